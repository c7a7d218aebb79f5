"""The Triton kernels, one to a file, each with its launcher. `backend` puts them together."""
