"""The devices of a Ray cluster, as opdock devices. It has no public Python names."""
