"""Running requests: from a queue of prompts to steps of a model, and their tokens."""
