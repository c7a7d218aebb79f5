"""The CPU library: each instruction set, any thread count, and how it fails."""

import itertools
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import pathnet
from csrc import build as builder
from pathnet.dispatch.planning import request_for
from pathnet.kernels import backends, cuda, native, passes
from pathnet.kernels.contract import Weights
from pathnet.kernels.cpu import backend as cpu
from tests.kernels.test_layer import offset, sliced, transposed
from tests.kernels.test_prox import assert_optimal
from tests.kernels.test_steps import assert_matches_adam, assert_matches_centred_adam
from tests.oracle import (
    assert_equal,
    assert_exact_in_layer_and_step,
    assert_matches_eager,
    eager,
    fused,
    integer_problem,
    layer_of,
    problem,
    run,
    threads,
)

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


def sizes(*edges):
    """Small sizes, and those around the kernels' block boundaries."""
    return st.integers(1, 40) | st.builds(int.__add__, st.sampled_from(edges), st.integers(-2, 17))


shapes = st.tuples(
    sizes(48, 64, 130, 192, 384, 520),
    sizes(64, 96, 400, 1024),
    sizes(48, 96, 128, 208, 384, 768),
    st.sampled_from([1, 1, 1, 2, 7, 16]),
)


@settings(max_examples=100)
@given(
    shapes,
    st.sampled_from([1, 2, 3, 7]),
    st.lists(st.sampled_from([torch.clone, transposed, sliced, offset]), min_size=5, max_size=5),
    st.sampled_from([(True,) * 5] * 16 + list(itertools.product([False, True], repeat=5))),
    st.sampled_from([0.25, None]),
    st.sampled_from([1, 1, 0.15, 0.01]),
)
def test_any_shape_is_exact_on_integers(
    build, shape, count, layouts, needs_grad, grad_norm, density
):
    tensors, grad_y = integer_problem(*shape)
    tensors[0] *= torch.rand(shape[:2]) < density
    moved = [layout(tensor) for layout, tensor in zip(layouts, tensors, strict=True)]
    with threads(count):
        ours = run(fused, moved, grad_y, grad_norm, needs_grad)
    theirs = run(eager, [t.double() for t in tensors], grad_y, grad_norm, needs_grad)
    assert_equal(ours, [t if t is None else t.float() for t in theirs])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shape", [(203, 1031, 397, 1), (1100, 331, 403, 10)], ids=str)
def test_accuracy_over_many_blocks(build, shape, count):
    with threads(count):
        assert_matches_eager(*problem(*shape))


@pytest.mark.parametrize("shape", [(7, 1031, 23, 1), (9, 331, 21, 10)], ids=str)
def test_adam_and_prox_over_many_blocks(build, shape):
    tensors, target = problem(*shape)
    with threads(3):
        assert_matches_adam(layer_of(tensors), tensors[0], target)
        assert_optimal(layer_of(tensors), 0.01)


@pytest.mark.parametrize("k", [1, 3])
def test_a_centred_step_on_rows_that_end_within_a_vector(build, k):
    tensors, target = problem(40, 21, 50, k)
    assert_matches_centred_adam(layer_of(tensors), tensors[0], target)


def mostly_zeros(k):
    """Large and sparse enough for every build to skip zeros. Input 0 is zero in every sample."""
    tensors, grad_y = integer_problem(205, 431, 801, k)
    tensors[0] *= torch.rand(205, 431) < 0.05
    tensors[0][:, 0] = 0
    return tensors, grad_y


@pytest.mark.parametrize("k", [1, 10])
def test_dense_rows_that_the_density_estimate_misses(build, k):
    tensors, grad_y = mostly_zeros(k)
    tensors[0][1:12] = 1
    assert_equal(run(fused, tensors, grad_y), run(eager, tensors, grad_y))


def test_dense_columns_beside_one_hot_columns(build):
    """One part of the columns takes the dense matmul. Its last tile must not reach the next."""
    dense, one_hot = 768, 2000
    tensors, grad_y = integer_problem(130, dense + one_hot, 230, 10)
    tensors[0][:, :dense] = torch.randint(1, 4, (130, dense))
    tensors[0][:, dense:] = F.one_hot(torch.randint(one_hot, (130,)), one_hot)
    with pathnet.use_route("dense"), threads(1):
        assert_exact_in_layer_and_step(tensors, grad_y)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_zeros_are_skipped_where_there_are_many(build, sparse, norm, monkeypatch):
    tensors, _ = mostly_zeros(10) if sparse else integer_problem(205, 431, 801, 10)
    layer = layer_of(tensors, norm)
    statuses, call = [], build.call
    monkeypatch.setattr(build, "call", lambda *arguments: statuses.append(call(*arguments)))
    with pathnet.use_route("dense"):
        y, total = layer(tensors[0], return_path_norm=True)
    y.sum().backward()
    assert statuses == [native.SKIPPED_ZEROS if sparse else native.DONE] * 2
    torch.testing.assert_close(total, eager(*tensors, norm=norm)[1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("zeros", ["inputs", "pairs"])
def test_a_skipped_zero_still_spreads_nan(build, zeros, bad):
    for spoiled, at in ((0, (7, 3)), (1, (300, 0)), (1, (300, 5)), (3, (2, 300)), (5, (150, 1))):
        tensors, grad_y = mostly_zeros(3) if zeros == "inputs" else integer_problem(160, 90, 310, 3)
        [*tensors, grad_y][spoiled][at] = bad
        with pathnet.use_route("dense"):
            ours, theirs = run(fused, tensors, grad_y), run(eager, tensors, grad_y)
        for index in (0, 2, 3):  # the three large matmuls
            torch.testing.assert_close(ours[index], theirs[index], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [1, 10])
def test_adam_on_mostly_zeros(build, k):
    tensors, target = problem(50, 431, 401, k)
    assert_matches_adam(layer_of(tensors), tensors[0] * (torch.rand(50, 431) < 0.05), target)


@pytest.mark.full
def test_it_compiles_at_the_sanitizers_optimisation_level(tmp_path):
    assert builder.build(tmp_path, ["portable"], ["-O1"])
    assert (tmp_path / "libpathnet_portable.so").exists()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("route", "k", "shift"),
    [("mask", 1, 0), ("dense", 10, 0), ("sparse", 70, 40), ("sparse", 130, 0)],
)
def test_the_output_scale(build, route, k, shift, order):
    """A power of two changes no rounding, so the results are those of scaled output weights."""
    (x, *tensors), grad_y = integer_problem(130, 37, 131, k)
    tensors[1] -= shift
    weights, needs_grad, grad_norm = Weights(*tensors), (True,) * 5, torch.tensor(0.25)
    fused_route = build.backend().routes[route]

    def results(weights, scale):
        request = request_for(x, weights, order, needs_grad, output_scale=scale)
        kernels = fused_route.make(request, fused_route.tilings(request)["default"])
        y, norm, saved = passes.forward(kernels, None, x, weights)
        batch = x, weights, saved, grad_y, grad_norm
        return [y, norm, *passes.backward(kernels, None, *batch, needs_grad)]

    expected = results(weights._replace(output_weight=weights.output_weight / 8), 1.0)
    expected[5] /= 8
    assert_equal(results(weights, 1 / 8), expected)


def test_nan_passes_relu(build):
    tensors, _ = problem(40, 5, 9)
    tensors[0][33, 1] = torch.nan
    assert fused(*tensors)[0].isnan().flatten().nonzero().tolist() == [[33]]


def test_both_libraries_were_built():
    """An optional extension fails silently, so this is where CI notices."""
    assert backends.load("cpu").name == "cpu"
    for name in cpu.INSTRUCTION_SETS if os.uname().machine == "x86_64" else ["portable"]:
        assert Path(native.__file__).with_name(f"libpathnet_{name}.so").exists()
    try:
        cuda.CudaKernels()
    except native.Unavailable as error:
        if f"`{os.environ.get('NVCC', 'nvcc')}` was not found" not in str(error):
            raise
        pytest.skip("there is no nvcc")


def test_a_stale_library_is_refused(monkeypatch):
    monkeypatch.setattr(native, "ABI_VERSION", native.ABI_VERSION + 1)
    with pytest.raises(native.Unavailable, match="stale"):
        cpu.CpuKernels()


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("PATHNET_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match="PATHNET_CPU_ISA is 'sse9'"):
        cpu.CpuKernels()


def test_the_denormal_mode_is_restored():
    fused(*problem(100, 100, 1000)[0])
    assert (torch.full((200_000,), 1e-30) * 1e-10).count_nonzero() == 200_000


def test_python_threads_may_call_at_once():
    tensors, grad_y = problem(64, 100, 500)
    results = []
    workers = [
        threading.Thread(target=lambda: results.append(run(fused, tensors, grad_y))) for _ in "abc"
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(results) == 3
    for result in results:
        assert_equal(result, run(fused, tensors, grad_y))


@pytest.mark.skipif(SANITIZED, reason="ASan aborts where malloc would fail")
def test_a_failed_allocation_raises():
    """The scratch for 2⁴⁰ inputs is past any address space, and is asked for before any read."""
    spec = native.RouteSpec(0, cpu.TILINGS["default"], 2**40, 1, 1, 1, 1.0)
    huge = mock.patch.object(native, "route_spec", return_value=spec)
    with huge, pathnet.use_route("mask"), pytest.raises(MemoryError):
        fused(*problem(192, 1, 1)[0])


def test_a_freed_weight_raises():
    tensors, _ = problem(8, 5, 9)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no storage"):
        fused(*tensors)


def test_a_weight_replaced_before_the_backward_raises():
    layer = pathnet.TwoLayerReLU(5, 9)
    with pathnet.use_backend("cpu"):
        y = layer(torch.ones(8, 5))
    layer.hidden_weight.data = torch.ones(9000, 5)
    with pytest.raises(RuntimeError, match="changed its shape"):
        y.sum().backward()


def test_the_registered_operators_check_their_arguments():
    tensors, grad_y = problem(8, 5, 9)
    choice = "cpu", "mask", None
    with pytest.raises(ValueError, match="x has shape"):
        torch.ops.pathnet.layer(tensors[0][:, :2], *tensors[1:], 1, [False] * 5, *choice)
    with pytest.raises(ValueError, match="saved has"):
        torch.ops.pathnet.layer_backward(*tensors, grad_y, grad_y, None, 1, [True] * 5, *choice)


def assert_serves_more_than_two_to_the_31_activations(device, k):
    """220 copies of 1,000 samples, so that the oracle needs only one copy."""
    tensors, grad_y = integer_problem(1000, 2, 10_000, k, device=device)
    with pathnet.use_route("mask" if k == 1 else "dense"):  # with two inputs, the default streams
        ours = run(fused, [tensors[0].repeat(220, 1), *tensors[1:]], grad_y.repeat(220, 1), None)
    y, norm, grad_x, *gradients = run(eager, tensors, grad_y, None)
    assert_equal(
        ours, [y.repeat(220, 1), norm, grad_x.repeat(220, 1), *(220 * g for g in gradients)]
    )


@pytest.mark.parametrize("k", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.slow
def test_more_than_two_to_the_31_activations(k):
    assert_serves_more_than_two_to_the_31_activations("cpu", k)
