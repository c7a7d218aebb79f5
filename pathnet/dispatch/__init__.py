"""Checks and plans a call of the layer, and runs its kernels under autograd or torch.compile."""
