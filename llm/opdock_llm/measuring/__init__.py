"""The work of `opdock bench`, `profile` and `diff`, and the batches of `conform --model`."""
