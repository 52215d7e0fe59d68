"""What a run found, in each of its forms."""
