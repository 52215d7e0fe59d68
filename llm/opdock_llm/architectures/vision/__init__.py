"""Vision towers, which turn an image into embeddings that stand among a prompt's tokens."""
