"""An installed wheel runs its kernels, with one OpenMP runtime in the process."""

import re
from pathlib import Path

import torch

import pathnet

layer, x = pathnet.TwoLayerReLU(64, 1000), torch.rand(100, 64)
with pathnet.use_backend("cpu"):  # raises if the kernels cannot serve
    layer(x).sum().backward()
runtimes = set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))
assert len(runtimes) == 1, runtimes
