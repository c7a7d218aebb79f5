"""Files that are written whole or not at all, and result tables."""
