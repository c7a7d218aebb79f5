"""Seeded random calls on patchy data, in every CPU build.

The kernels choose their path tile by tile, by what the data hold. So x, the mask and the output's
gradient each get dense blocks inside sparse ones, and the reverse. All values are small integers,
on which each gradient must equal float64's.
"""

import functools
import itertools
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import pathnet
from pathnet.kernels.cpu import backend as cpu
from tests.oracle import (
    NAMES,
    assert_as_accurate,
    eager,
    fused,
    integer_problem,
    layer_of,
    run,
    threads,
    to,
)

SPARSE, DENSE = (0.0, 0.002, 0.02, 0.2), (0.6, 1.0, 1.0, 1.0)
SEEDS = [
    pytest.param(range(25), id="sample"),
    pytest.param(range(25, 250), id="more", marks=pytest.mark.full),
]


def segments(draw, size):
    """Up to four slices that cover `size`. They often end where the kernels' blocks do."""
    units = [draw.choice([1, 16, 64]) for _ in range(draw.randint(0, 3))]
    cuts = sorted({0, size, *(draw.randrange(size) // unit * unit for unit in units)})
    return [slice(*pair) for pair in itertools.pairwise(cuts)]


def patch(draw, size):
    """From a tenth to half of `size`, at its start, at its end or within."""
    length = math.ceil(size * draw.uniform(0.1, 0.5))
    start = draw.choice([0, size - length, draw.randint(0, size - length)])
    return slice(start, start + length)


def patches(draw, rows, columns):
    """A matrix of 0 and 1, with dense blocks inside a sparse one or the reverse."""
    outside, inside = draw.sample([SPARSE, DENSE], 2)
    density = torch.full((rows, columns), draw.choice(outside))
    for _ in range(draw.choice([0, 1, 1, 1, 2])):
        whole_columns, whole_rows = (..., patch(draw, columns)), patch(draw, rows)
        block = patch(draw, rows), patch(draw, columns)
        density[draw.choice([whole_columns, whole_columns, whole_rows, block])] = draw.choice(
            inside
        )
    return torch.rand(rows, columns) < density


def patchy_problem(draw, k):
    """[x, four weights] and the output's gradient."""
    if draw.random() < 0.5:  # several of the largest blocks in each direction
        n, d, m = draw.randint(65, 200), draw.randint(800, 6000), draw.randint(100, 300)
    else:
        n, d, m = (int(most ** draw.random()) for most in (400, 800, 400))
    torch.manual_seed(seed := draw.randrange(2**31))
    tensors, grad_y = integer_problem(n, d, m, k, seed=seed)
    x, hidden_weight = tensors[:2]
    x[x == 0], grad_y[grad_y == 0] = 1, -1  # or no block would be fully dense
    x *= patches(draw, n, d)
    grad_y *= patches(draw, n, k)
    # Each segment of samples gets an input of its own, which switches blocks of neurons on or off.
    for column, samples in zip(range(d), segments(draw, n), strict=False):
        x[:, column], x[samples, column] = 0, 1
        deviation = 1 + float(x[samples].square().sum(1).mean() * 2) ** 0.5
        for neurons in segments(draw, m):
            hidden_weight[neurons, column] = round(draw.choice([-9, -2, -2, 0, 0, 9]) * deviation)
    return tensors, grad_y


@functools.lru_cache(maxsize=25)
def call_and_answer(seed):
    draw = random.Random(seed)
    route = draw.choice(["mask", "dense", "dense", "sparse"])
    k = 1 if route == "mask" else draw.choice([2, 3, 10, 16, 17, 40])
    tensors, grad_y = patchy_problem(draw, k)
    tiling = draw.choice(list(cpu.TILINGS)) if route != "sparse" and draw.random() < 0.3 else None
    needs_grad = [draw.random() < 0.85 for _ in range(5)]
    exact = run(eager, to(tensors, torch.float64), grad_y, wanted=needs_grad)
    return (route, tiling), draw.choice([1, 1, 2, 3]), tensors, grad_y, needs_grad, exact


@pytest.mark.parametrize("seeds", SEEDS)
def test_each_gradient_is_exact(build, seeds):
    for seed in seeds:
        choice, thread_count, tensors, grad_y, needs_grad, exact = call_and_answer(seed)
        with pathnet.use_route(*choice), threads(thread_count):
            ours = run(fused, tensors, grad_y, wanted=needs_grad)
        for name, found, right in zip(NAMES, ours, exact, strict=True):
            if name == "norm":  # the only sum that can pass 2²⁴
                assert_as_accurate(found, right.float(), right, f"seed {seed}: {name}")
            else:
                is_right = found is right is None or torch.equal(found.double(), right)
                assert is_right, f"seed {seed}, {choice}: {name}"


def stepped_by_pytorch(tensors, target, lr):
    weights = [weight.detach().requires_grad_() for weight in tensors[1:]]
    y, norm = eager(tensors[0], *weights)
    (F.mse_loss(y, target.to(y.dtype)) + norm / lr).backward()
    return [(weight - 1.75 * lr * weight.grad).detach() for weight in weights]


@pytest.mark.parametrize("seeds", SEEDS)
def test_the_native_loop_steps_on_the_right_gradients(build, seeds):
    """Only the third step moves the weights, by a momentum of 1.75 times the gradient."""
    for seed in seeds:
        draw = random.Random(seed)
        tensors, residual = patchy_problem(draw, draw.choice([1, 1, 2, 10, 16]))
        x, exact = tensors[0], to(tensors, torch.float64)
        target = (eager(*exact)[0] - residual).float()
        lr = residual.numel() / 2  # so that the step is a sum of integers
        options = {"method": "sgd", "momentum": 0.5, "schedule": lambda step: step == 2, "lr": lr}
        options |= {"steps": 3, "batch_size": None, "shrink": False, "progress": False}
        with (
            pathnet.use_route("mask" if residual.shape[1] == 1 else "dense"),
            threads(draw.choice([1, 2, 3])),
            mock.patch.object(build, "call", wraps=build.call) as calls,
        ):
            trained = pathnet.fit(layer_of(tensors), x, target, penalty=1 / lr, **options).layer
        assert "pathnet_run_steps" in {call.args[0] for call in calls.call_args_list}
        theirs, right = (stepped_by_pytorch(start, target, lr) for start in (tensors, exact))
        # An output weight's gradient sums activations times residuals, which may cancel.
        terms = residual.double().abs().T @ F.relu(F.linear(*exact[:3]))
        for name, *results in zip(NAMES[3:], trained.weights, theirs, right, strict=True):
            scale = terms.max().item() if name == "output_weight" else 0.0
            assert_as_accurate(*results, f"seed {seed}: {name}", scale)
