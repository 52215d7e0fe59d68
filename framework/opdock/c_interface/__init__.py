"""Backends that are shared libraries, written against `include/opdock.h`."""
