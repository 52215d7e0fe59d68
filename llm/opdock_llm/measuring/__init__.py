"""The work of `opdock bench` and `opdock diff`."""
