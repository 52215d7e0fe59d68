"""Sequence state: pools of pages, the tree of prefixes that indexes them, and their one budget."""
