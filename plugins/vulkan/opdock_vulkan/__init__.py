"""The Vulkan backend. It has no public Python names: open it as the device `vulkan`."""
