"""Checks a device on a real model: the work of `opdock conform --model` and `opdock diff`."""
