"""The layers, settings and weights from which an architecture is built."""
