"""From a call's tensors to the kernels: check, plan, run."""
