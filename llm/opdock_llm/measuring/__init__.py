"""The work of `opdock bench` and `opdock diff`, and the batches of `opdock conform --model`."""
