"""The forward and backward of every back end, against PyTorch."""

import itertools
import math

import pytest
import torch

import pathnet
from pathnet.kernels import passes
from tests.conftest import INTERPRETING
from tests.oracle import (
    DTYPES,
    NAMES,
    assert_as_accurate,
    assert_equal,
    assert_matches_eager,
    eager,
    fused,
    integer_problem,
    problem,
    run,
    to,
)

# No multiple of any tile; aligned and wide; each side of the fused output count.
SHAPES = [(1, 1, 1, 1), (37, 53, 301, 1), (131, 48, 2051, 1), (70, 67, 99, 3), (33, 32, 80, 16)]
SHAPES += [(21, 19, 45, 17)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_is_as_accurate_as_eager(device, shape, dtype):
    assert_matches_eager(*problem(*shape, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [SHAPES[1], SHAPES[3], SHAPES[5]], ids=str)
def test_the_l2_norm(device, shape, dtype):
    """Its subgradient is zero on a side that is zero."""
    tensors, grad_y = problem(*shape, dtype=dtype, device=device)
    tensors[1][:2] = tensors[2][:2] = tensors[3][:, 1:3] = 0
    assert_matches_eager(tensors, grad_y, norm="l2")
    assert_matches_eager(tensors, None, norm="l2")


def test_the_dense_route_serves_one_output_too(device):
    if pathnet.backend_for(torch.ones(1, device=device)) == "reference":
        pytest.skip("it has no fused route")
    with pathnet.use_route("dense"):
        assert_matches_eager(*problem(37, 53, 70, device=device))


@pytest.mark.parametrize("k", [1, 5])
def test_small_integers_are_exact(device, k):
    """This pins relu'(0) = 0 and sign(0) = 0."""
    tensors, grad_y = integer_problem(45, 21, 70, k, device=device)
    assert_equal(run(fused, tensors, grad_y), run(eager, tensors, grad_y))


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("biases", [(False, False), (False, True), (True, False)], ids=str)
def test_biases_are_optional(device, biases, k):
    assert_matches_eager(*problem(9, 7, 11, k, device=device, biases=biases))


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("used", ["y", "norm", "both"])
def test_any_subset_may_require_gradients(device, used, k):
    tensors, grad_y = integer_problem(5, 7, 9, k, device=device)
    grad_outputs = None if used == "norm" else grad_y, None if used == "y" else 0.25
    for needs_grad in itertools.product([False, True], repeat=5):
        assert_equal(
            run(fused, tensors, *grad_outputs, needs_grad),
            run(eager, tensors, *grad_outputs, needs_grad),
        )


@pytest.mark.parametrize("k", [1, 3, 20])
def test_inference_matches_training(device, k):
    tensors, grad_y = problem(35, 20, 70, k, device=device)
    assert_equal(fused(*tensors), run(fused, tensors, grad_y)[:2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 300, 37, 1), (1, 17, 270, 40)], ids=str)
def test_the_norm_alone(device, shape, dtype):
    def norm_alone(x, *weights):
        return eager(x, *weights)[0], pathnet.functional.path_norm(*weights[:3])

    assert_matches_eager(problem(*shape, dtype=dtype, device=device)[0], None, function=norm_alone)


def test_a_half_precision_norm_does_not_overflow(device):
    weight = torch.full((300, 300), 2.0, dtype=torch.float16, device=device)
    _, norm = fused(weight[:1], weight, None, weight[:1])
    assert (norm.dtype, norm.item()) == (torch.float32, 360_000)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)], ids=str)
def test_any_leading_dimensions(device, leading):
    tensors, grad_y = problem(math.prod(leading), 7, 11, 2, device=device)
    tensors[0] = tensors[0].reshape(*leading, 7)
    assert_matches_eager(tensors, grad_y.reshape(*leading, 2))


def transposed(tensor):
    return tensor.T.contiguous().T if tensor.dim() == 2 else tensor


def sliced(tensor):
    return torch.stack([tensor, tensor + 1], -1)[..., 0]


def offset(tensor):
    return torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view(tensor.shape)


def negated_lazily(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("layout", [transposed, sliced, offset, negated_lazily])
def test_layout_does_not_matter(device, layout, k):
    tensors, grad_y = integer_problem(18, 16, 32, k, device=device)
    moved = [layout(tensor) for tensor in tensors]
    assert_equal(run(fused, moved, layout(grad_y)), run(eager, tensors, grad_y))


def test_an_expanded_output_gradient(device):
    tensors, _ = integer_problem(18, 5, 9, device=device)
    ones = torch.ones((), device=device).expand(18, 1)
    assert_equal(run(fused, tensors, ones), run(eager, tensors, ones))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_in_eager_is_not_finite(device, bad, k, dtype):
    for spoiled in range(6):
        tensors, grad_y = problem(6, 5, 9, k, dtype=dtype, device=device)
        [*tensors, grad_y][spoiled].view(-1)[-1] = bad
        ours, theirs = run(fused, tensors, grad_y), run(eager, tensors, grad_y)
        for name, left, right in zip(NAMES, ours, theirs, strict=True):
            assert not (left.isfinite() & ~right.isfinite()).any(), (spoiled, name)
        if spoiled == 0:
            assert ours[0][:-1].isfinite().all(), "a bad sample spoils no other's output"


@pytest.mark.parametrize("k", [1, 3])
def test_the_same_call_gives_the_same_bits(device, k):
    tensors, grad_y = problem(130, 70, 140 if INTERPRETING else 600, k, device=device)
    assert_equal(run(fused, tensors, grad_y), run(fused, tensors, grad_y))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("k", [3, 20])
def test_activations_past_the_budget_are_recomputed(device, k, dtype, monkeypatch):
    monkeypatch.setattr(passes, "KEPT_ACTIVATIONS", 32 * 40)
    monkeypatch.setattr(passes, "chunk_rows", lambda x, width: 32)
    assert_matches_eager(*problem(100, 9, 40, k, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("k", [1, 3, 20])
def test_autocast(device, k, dtype):
    def under_autocast(function):
        return torch.autocast(device, dtype)(function)

    # Values that the low precision holds exactly keep every mask bit where it is.
    tensors, grad_y = problem(40, 33, 70, k, dtype=dtype, device=device)
    tensors = to(tensors, torch.float32)
    ours, theirs = (run(under_autocast(f), tensors, grad_y) for f in (fused, eager))
    exact = run(eager, to(tensors, torch.float64), grad_y)
    for name, *results in zip(NAMES, ours, theirs, exact, strict=True):
        assert results[0].dtype == results[1].dtype
        if name not in ("y", "norm"):  # float32 gradients of low-precision matmuls
            results[:2] = to(results[:2], dtype)
        assert_as_accurate(*results, name)
