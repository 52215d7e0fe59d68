"""Single calls as `.npz` files, with their expected results, for a test bench with no Python."""
