"""`opdock perplexity`: llama-perplexity's method, its figures and its files of logits."""
