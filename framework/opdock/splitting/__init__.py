"""Passes that spread a graph, written for one device, over several."""
