"""Images: from a file's bytes to the embeddings that stand among a prompt's tokens."""
