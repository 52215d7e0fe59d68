"""Profiles: when each step and copy of a plan ran, what it did, and why it was there."""
