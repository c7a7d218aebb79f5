"""Two gloo ranks on loopback give the single-process result, with the penalty counted once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pathnet
from tests.oracle import eager, layer_of, problem
from tests.pathnet.test_layer import block
from tests.processes import spawn

PENALTY = 0.01


def train(model, objective):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        objective().backward()
        optimizer.step()


def check(rank, wrapper, k, separate_norm):
    tensors, target = problem(12, 7, 21, k)
    x, layer, expected = tensors[0], layer_of(tensors), layer_of(tensors)

    def whole_objective():
        y, norm = eager(x, *expected.weights)
        return F.mse_loss(y, target) + PENALTY * norm

    if wrapper == "ddp":
        model = DistributedDataParallel(layer)
    else:
        mesh = init_device_mesh("cpu", (2,))
        model = fully_shard(layer, mesh=mesh, reshard_after_forward=wrapper == "fsdp-reshard")
    torch.testing.assert_close(layer.path_norm(), expected.path_norm())

    def own_objective():
        rows = x.chunk(2)[rank]
        y, norm = (model(rows), layer.path_norm()) if separate_norm else model(rows, True)
        return F.mse_loss(y, target.chunk(2)[rank]) + PENALTY * norm

    train(expected, whole_objective)
    with pathnet.use_backend("cpu"):
        train(model, own_objective)
    weights = [w.full_tensor() if wrapper != "ddp" else w for w in layer.weights]
    torch.testing.assert_close(
        weights, list(expected.weights), msg=lambda text: f"{wrapper} {k} {separate_norm}: {text}"
    )
    with pytest.raises(TypeError, match="DDP or FSDP"):
        pathnet.FusedAdam(model)


def check_fused(rank, wrapper):
    torch.manual_seed(0)
    expected, x = block(), torch.randn(12, 7)
    pathnet.fuse(model := copy.deepcopy(expected))
    mesh = init_device_mesh("cpu", (2,))
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model, mesh=mesh)
    train(expected, lambda: expected(x).square().mean())
    with pathnet.use_backend("cpu"):
        train(wrapped, lambda: wrapped(x.chunk(2)[rank]).square().mean())
    torch.testing.assert_close(wrapped(x), expected(x))


def every_wrapper(rank, group, folder):
    for wrapper in ("ddp", "fsdp", "fsdp-reshard"):
        check_fused(rank, wrapper)
        for k in (1, 3):
            for separate_norm in (False, True):
                check(rank, wrapper, k, separate_norm)


@pytest.mark.slow
def test_ddp_and_fsdp(tmp_path):
    spawn(every_wrapper, 2, tmp_path)
