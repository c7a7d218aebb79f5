"""Optimisers for one layer, and their losses."""
