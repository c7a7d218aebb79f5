"""The Triton kernels. Each has its own file, with the function that adds its launch below it.

`sequences` puts the launches of each pass in order, and `backend` runs them on tensors.
"""
