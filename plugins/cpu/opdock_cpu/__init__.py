"""The devices `reference` (NumPy) and `cpu` (C). Reach them through `opdock.open_device`."""
