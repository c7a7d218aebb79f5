"""The CPU back end: the SIMD kernels of csrc/cpu."""
