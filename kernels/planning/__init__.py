"""Which kernels a call runs: `plan` decides, from what the other modules here know."""
