"""An installed wheel's kernels load, agree with PyTorch on several threads, and train."""

import tempfile
from pathlib import Path

import torch

import pathnet

torch.manual_seed(0)
torch.set_num_threads(2)
x = torch.randint(-2, 3, (100, 64)).float()
for outputs in (1, 10):
    layer, results = pathnet.TwoLayerReLU(64, 1000, outputs), []
    for weight in layer.parameters():
        weight.detach().random_(-2, 3)  # every sum of small integers is exact
    for backend in ("cpu", "reference"):
        with pathnet.use_backend(backend):  # raises if the kernels cannot serve
            y = layer(x)
        results.append([y, *torch.autograd.grad(y.sum(), list(layer.parameters()))])
    torch.testing.assert_close(*results, rtol=0, atol=0)

with tempfile.TemporaryDirectory() as folder:
    path, x, target = Path(folder, "run.safetensors"), x[:, :4], x[:, :1].relu()
    options = {"penalty": 1e-4, "steps": 100, "lr": 0.02, "seed": 0, "progress": False}
    pathnet.fit(pathnet.TwoLayerReLU(4, 32), x, target, checkpoint=path, **options)
    assert (pathnet.load_layer(path)(x) - target).square().mean() < 0.1 * target.var()
