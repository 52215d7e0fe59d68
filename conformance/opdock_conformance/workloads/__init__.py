"""Checks a device on the steps that a program is about to run, at their real sizes."""
