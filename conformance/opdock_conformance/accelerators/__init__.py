"""What the suite needs for a device that may decline any step."""
