"""Batches reach the layer's device whole, and the host does not wait for that device."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pathnet
from pathnet import TwoLayerReLU
from pathnet.optim import losses
from pathnet.training.data import batches
from pathnet.training.data.loaders import LoaderSource
from tests.oracle import assert_equal

X = torch.rand(60, 8, generator=torch.Generator().manual_seed(0))
TASKS = {
    "squared": (1, X[:, 0]),
    "logistic": (1, (X[:, 0] > 0.5).float()),
    "cross_entropy": (3, (3 * X[:, 0]).floor()),
}


def loader_of(y):
    return DataLoader(TensorDataset(X.double(), y, X[:, 1]), batch_size=20, shuffle=True)


class Transfers(TorchDispatchMode):
    """Counts copies to the meta device. It holds no values, so each wait for one raises."""

    copies = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is torch.ops.aten._to_copy.default:
            self.copies += arguments[0].is_cpu and result.is_meta
        return result


@pytest.mark.parametrize("loss", TASKS)
def test_a_batch_is_checked_and_summed_without_reading_the_device(loss):
    k, y = TASKS[loss]
    layer = TwoLayerReLU(8, 5, k, device="meta")
    source = LoaderSource(loader_of(y), layer, losses.resolve(loss), 1, 0, keeps_record=True)
    with Transfers() as transfers:
        found = [source.next_batches(step, 1) for step in range(7)]
    assert all(tensor.is_meta for samples, rows in found for tensor in (*samples, rows))
    assert transfers.copies == 7 * 3
    assert source.record()["read"] == 3


def test_a_copy_to_a_gpu_starts_from_pinned_memory_of_its_own_and_does_not_block(monkeypatch):
    staged, copies = torch.empty_like(X), []
    monkeypatch.setattr(torch, "empty_like", lambda _, pin_memory: pin_memory and staged)
    monkeypatch.setattr(torch.Tensor, "to", lambda t, _, **how: copies.append((t is staged, how)))
    batches.sent(X, torch.device("cuda"))
    assert copies == [(True, {"non_blocking": True})]
    assert torch.equal(staged, X)


@pytest.mark.gpu
@pytest.mark.parametrize("loss", TASKS)
def test_more_steps_before_an_evaluation_add_no_wait_for_the_gpu(loss, tmp_path):
    def waits(steps):
        k, y = TASKS[loss]
        layer, path = TwoLayerReLU(8, 50, k, device="cuda"), tmp_path / f"{steps}"
        options = {"penalty": 1e-3, "loss": loss, "shrink": False, "checkpoint": path}
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                pathnet.fit(layer, loader_of(y), steps=steps, progress=False, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in said)

    waits(5)  # the first-use check waits
    assert waits(40) == waits(10)


class Refilled(IterableDataset):
    """Yields one buffer again and again, with new content."""

    def __iter__(self):
        buffer = torch.empty(20, 8)
        for rows in X.split(20):
            yield buffer.copy_(rows), rows[:, 0]


def test_a_loader_may_refill_one_buffer():
    layer, plain = TwoLayerReLU(8, 5), [(rows, rows[:, 0]) for rows in X.split(20)]
    ours, theirs = (
        pathnet.fit(layer, loader, validation=loader, penalty=1e-3, steps=5, seed=0)
        for loader in (DataLoader(data, batch_size=None) for data in (Refilled(), plain))
    )
    assert_equal(ours.layer.weights, theirs.layer.weights)
    assert ours.history.validation_loss == theirs.history.validation_loss
