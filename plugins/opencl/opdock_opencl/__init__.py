"""The OpenCL backend. It has no public Python names."""
