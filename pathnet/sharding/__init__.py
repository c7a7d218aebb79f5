"""A layer's neurons, spread over the ranks of a process group."""
