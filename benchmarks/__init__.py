"""Scripts that time pathnet beside eager and compiled PyTorch. Run them with `python -m`."""
