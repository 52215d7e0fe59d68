"""Sizes and placement, as values. Nothing here allocates memory or changes what it is given."""
