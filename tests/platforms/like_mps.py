"""A script: the layer, its steps and `fit` give the CPU's results on the stand-in for `mps`."""

import tempfile
from pathlib import Path

import torch

import pathnet
from tests.platforms.stand_in import DEVICE, Device

torch.manual_seed(0)
X = torch.rand(200, 8)
Y = (X[:, :1] - X[:, 1:2]).abs()


def fresh(device, outputs=1):
    torch.manual_seed(1)
    return pathnet.TwoLayerReLU(8, 40, outputs).to(device)


def gradients(device):
    layer = fresh(device)
    y, norm = layer(X.to(device), return_path_norm=True)
    (y.sum() + norm).backward()
    return [y, norm, *(weight.grad for weight in layer.parameters())]


def steps(device):
    """Each optimiser's first step is spoiled, and must change nothing."""
    layer = fresh(device)
    for optimizer in (pathnet.FusedAdam, pathnet.FusedSGD):
        step = optimizer(layer, 1e-2, penalty=1e-3).train_step
        for target in (Y * torch.inf, Y):
            step(X.to(device), target.to(device))
    pathnet.prox_(layer, 0.01)
    return [*layer.parameters(), pathnet.neuron_masses(layer).float()]


def fits(device):
    """From float64 arrays, from tensors on the device, and on from a checkpoint."""
    options = {"penalty": 1e-3, "steps": 20, "seed": 0, "progress": False}
    first = pathnet.fit(fresh(device), X.double().numpy(), Y.double().numpy(), **options)
    data = X.to(device), (Y[:, 0] > 0.3).long().to(device)
    with tempfile.TemporaryDirectory() as folder:
        options |= {"loss": "cross_entropy", "shrink": "drop", "checkpoint": Path(folder, "run")}
        pathnet.fit(fresh(device, 2), *data, **options)
        second = pathnet.fit(fresh(device, 2), *data, **options, resume=True)
    assert first.layer.hidden_weight.device == second.layer.hidden_weight.device == device
    return [*first.layer.parameters(), *second.layer.parameters()]


for work in (gradients, steps, fits):
    with pathnet.use_backend("reference"):
        expected = work(torch.device("cpu"))
    with Device():
        found = [tensor.detach().cpu() for tensor in work(DEVICE)]
    torch.testing.assert_close(found, expected)
