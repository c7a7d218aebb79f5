"""The launches that a plan holds, on the simulated GPU."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import triton

import pathnet
from benchmarks.counts import graph_nodes
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import launch, path_norm
from tests import simulated_gpu
from tests.oracle import assert_equal, integer_problem, layer_of, problem, run, tf32_allowed

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def on_the_kernels():
    with pathnet.use_backend("triton"):
        yield


def launches_of_a_step(shape, loss, precision="float32", weighted=False):
    (x, *weights), target = problem(*shape, device="cuda")
    optimizer = pathnet.FusedAdam(layer_of([x, *weights]), penalty=1e-3, allowance=1.0)
    target = target.argmax(1) if loss == "cross_entropy" else target
    x = x.bfloat16() if precision == "bfloat16" else x
    batch = x, target, loss, torch.ones(len(x), device="cuda") if weighted else None
    with (
        tf32_allowed(precision == "tf32"),
        torch.autocast("cuda", x.dtype, precision == "bfloat16"),
    ):
        optimizer.train_step(*batch)
        with simulated_gpu.counting() as counts:
            optimizer.train_step(*batch)
    assert counts.waits == counts.copies == 0
    return counts.names


@pytest.mark.parametrize(
    ("precision", "k", "expected"),
    [
        ("float32", 1, 5),
        ("tf32", 1, 5),
        ("bfloat16", 1, 4),
        ("float32", 10, 6),
        ("tf32", 10, 7),
        ("bfloat16", 10, 5),
    ],
)
def test_the_launches_of_a_step_with_a_built_in_loss(precision, k, expected):
    loss = "logistic" if k == 1 else "cross_entropy"
    for n in 7, 9000:  # the second splits the backward over the samples
        names = launches_of_a_step((n, 8, 32, k), loss, precision, weighted=n > 7)
        assert len(names) == expected, names


@pytest.mark.parametrize(
    ("k", "loss", "expected"), [(1, "squared", 5), (1, "logistic", 5), (10, "cross_entropy", 6)]
)
def test_fit_captures_no_other_launch(k, loss, expected):
    nodes = graph_nodes(k, loss)
    assert len(nodes) == expected, nodes


def test_a_callable_loss_runs_in_pytorch_between_the_kernels():
    names = launches_of_a_step((7, 8, 32, 1), F.l1_loss)
    assert "loss_kernel" not in names
    assert names.index("reduce_kernel") + 1 < names.index("open_step_kernel")


@pytest.mark.parametrize("name", ["target", "sample_weight"])
def test_a_tensor_on_another_device_never_reaches_the_loss_kernel(name):
    tensors, target = problem(7, 8, 32, device="cuda")
    batch = {"target": target, "sample_weight": torch.ones(7, device="cuda")}
    batch[name] = batch[name].cpu()
    with pytest.raises((RuntimeError, ValueError), match=f"{name} is on cpu"):
        pathnet.FusedAdam(layer_of(tensors)).train_step(tensors[0], **batch)


@pytest.mark.parametrize("k", [1, 3])
def test_a_warm_pass_describes_nothing_and_allocates_its_scratch_once(k):
    tensors, grad_y = problem(40, 8, 32, k, device="cuda")
    run(pathnet.functional.two_layer_relu, tensors, grad_y)
    allocate = launch.Scratch.allocate
    with (
        mock.patch.object(launch.Launcher, "describe", side_effect=AssertionError),
        mock.patch.object(launch.Scratch, "allocate", autospec=True, side_effect=allocate) as spy,
    ):
        run(pathnet.functional.two_layer_relu, tensors, grad_y)
    assert spy.call_count == 2


@pytest.mark.parametrize("k", [1, 3])
def test_a_new_batch_size_does_not_ask_tritons_compiler(k):
    tensors, grad_y = problem(40, 8, 32, k, device="cuda")
    run(pathnet.functional.two_layer_relu, tensors, grad_y)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
        for n in 1, 16, 33:
            run(pathnet.functional.two_layer_relu, [tensors[0][:n], *tensors[1:]], grad_y[:n])


def test_a_launcher_keeps_a_bounded_number_of_passes(monkeypatch):
    monkeypatch.setattr(launch, "MOST_CACHED", 3)
    launcher, x = launch.Launcher(lambda *_: None), torch.empty(1, device="cuda")
    for n in range(10):
        launcher(n, x)
        assert 1 <= len(launcher.cache) <= 3


def test_a_profilers_hook_sees_the_same_launches():
    tensors, grad_y = problem(40, 8, 32, device="cuda")
    expected, seen = run(pathnet.functional.two_layer_relu, tensors, grad_y), []
    hooks = triton.knobs.runtime.launch_enter_hook
    with (
        mock.patch.object(hooks, "calls", [lambda about: seen.append(about.get()["name"])]),
        simulated_gpu.counting() as counts,
    ):
        found = run(pathnet.functional.two_layer_relu, tensors, grad_y)
    assert seen == [name for name in counts.names if name.endswith("_kernel")] != []
    assert_equal(found, expected)


def test_an_unaligned_tensor_gets_code_of_its_own():
    with simulated_gpu.emulated(90) as kernels:
        (_, rows, _, outputs, _), _ = integer_problem(1, 16, 9, device="cuda")
        unaligned = torch.cat([rows[0, :1], rows.flatten()])[1:].view_as(rows)
        expected = (rows.abs().sum(1) * outputs.abs()).sum()
        for each in rows, unaligned, rows:
            assert path_norm.path_norm(Weights(each, None, outputs, None), 1) == expected
    assert kernels[0] is kernels[2] is not kernels[1]


@pytest.mark.parametrize(("d", "m", "k"), [(400, 3001, 1), (100, 90, 3), (1, 1, 1)])
def test_the_first_use_check_runs_the_very_kernels_of_the_call(unchecked_kernels, d, m, k):
    def kernels_of(call):
        with simulated_gpu.counting() as counts:
            call()
        return {each.compiled.hash for each in counts.launches if each.compiled}

    layer = pathnet.TwoLayerReLU(d, m, k, device="cuda")
    x, target = torch.randn(600, d, device="cuda"), torch.randn(600, k, device="cuda")
    checked = kernels_of(lambda: pathnet.plan_for(layer, x.requires_grad_(), return_path_norm=True))
    assert (
        set() < kernels_of(lambda: layer(x, return_path_norm=True)[0].sum().backward()) <= checked
    )

    optimizer, x = pathnet.FusedAdam(copy.deepcopy(layer)), x.detach()
    checked = kernels_of(lambda: pathnet.plan_for(layer, x, step=True))
    for loss in "hinge", F.l1_loss:
        assert (
            set() < kernels_of(lambda loss=loss: optimizer.train_step(x, target, loss)) <= checked
        )
