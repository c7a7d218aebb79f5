"""The mask route: one output, and one saved bit for each activation."""
