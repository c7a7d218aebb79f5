"""The compiled GPU kernels, executed on the emulator, against float64."""

from contextlib import contextmanager

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from pathnet.cli import check
from pathnet.kernels import backends, reference
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import tiles
from tests.combinations import cases
from tests.emulator import main_job
from tests.kernels import test_steps as steps
from tests.oracle import (
    PRECISIONS,
    assert_as_accurate,
    assert_matches_eager_in,
    layer_of,
    problem,
)
from tests.simulated_gpu import emulated

pytestmark = pytest.mark.simulated

ARCHITECTURES = 80, 86, 90
ROUTES = {"mask": 1, "dense": 10}

# Each is past one block in every direction. Only the first two have rows aligned to 16 bytes.
SHAPES = {
    "aligned": (131, 144, 144),
    "eights": (67, 72, 136),
    "ragged": (67, 75, 70),
    "single": (1, 1, 1),
    "long": (tiles.LONG_BATCH + 3, 16, 48),  # the backward is split over the samples
    "wide": (5, 16, 600),  # the input's gradient is split over the neurons
}


@contextmanager
def running(architecture, route, tiling=None):
    with emulated(architecture) as launched, pathnet.use_route(route, tiling):
        yield
    assert {"forward_kernel", "weight_backward_kernel"} <= {kernel.name for kernel in launched}


@pytest.mark.parametrize(
    ("architecture", "route", "precision", "shape"),
    cases(
        ARCHITECTURES,
        ROUTES,
        PRECISIONS,
        SHAPES,
        sample=[
            (90, "mask", "float32", "aligned"),
            (90, "mask", "bfloat16", "eights"),
            (90, "dense", "float32", "long"),
            (86, "mask", "tf32", "ragged"),
            (80, "dense", "float16", "aligned"),
        ],
    ),
)
def test_every_gradient(architecture, route, precision, shape):
    norm = "l1" if shape in ("aligned", "single", "wide") else "l2"
    with running(architecture, route, "large" if shape in ("aligned", "eights") else None):
        assert_matches_eager_in(precision, *SHAPES[shape], ROUTES[route], norm=norm, device="cuda")


@pytest.mark.parametrize(
    ("architecture", "route", "tiling"),
    cases(ARCHITECTURES, ROUTES, ["small", "norm apart", "overlapped"], sample=[]),
)
def test_each_candidate_of_tune(architecture, route, tiling):
    with running(architecture, route, tiling):
        assert_matches_eager_in("float32", 67, 272, 80, ROUTES[route], device="cuda")


@pytest.mark.parametrize(
    ("architecture", "precision", "d"),
    cases(ARCHITECTURES, PRECISIONS, [16, 17], sample=[(90, "bfloat16", 16)]),
)
def test_the_default_of_a_wide_layer_at_a_short_batch(architecture, precision, d):
    with running(architecture, "mask"):
        assert_matches_eager_in(precision, 20, d, tiles.NARROW + 16, 1, device="cuda")


@pytest.mark.parametrize(
    ("architecture", "route", "rule", "shape"),
    cases(
        ARCHITECTURES,
        ROUTES,
        ["adam", "centred", "sgd", "momentum"],
        ["aligned", "ragged", "long"],
        sample=[(90, "mask", "centred", "aligned"), (90, "dense", "momentum", "long")],
    ),
)
def test_each_update_rule(architecture, route, rule, shape):
    settings = {"lr": steps.RATES, "weight_decay": 0.3}
    with running(architecture, route, "large" if shape == "aligned" else None):
        tensors, target = problem(*SHAPES[shape], ROUTES[route], device="cuda")
        batch = layer_of(tensors, "l1" if shape == "aligned" else "l2"), tensors[0], target
        if rule == "centred":
            steps.assert_matches_centred_adam(*batch)
        elif rule == "adam":
            steps.assert_matches_adam(*batch, **settings)
        else:
            kinds, momentum = (pathnet.FusedSGD, torch.optim.SGD), 0.9 * (rule == "momentum")
            steps.assert_matches_twin(kinds, *batch, momentum=momentum, **settings)


@pytest.mark.parametrize(
    ("architecture", "route", "loss"),
    cases([86, 90], ROUTES, steps.LOSSES, sample=[(90, "dense", "labels")]),
)
def test_each_built_in_loss(architecture, route, loss):
    with running(architecture, route):
        steps.assert_loss_matches(loss, (35, 20, 24, ROUTES[route]), "cuda", weighted=True)


@pytest.mark.parametrize(
    ("route", "shape"),
    [
        ("mask", (32 * 255 + 5, 3, 8, 1)),
        ("dense", (8 * 255 + 5, 3, 8, 2)),
        ("dense", (2, 4, 2120, 2)),
    ],
    ids=["mask samples", "dense samples", "parts"],
)
@pytest.mark.full
def test_each_loop_of_the_loss_kernel_turns_twice(route, shape):
    with running(90, route):
        steps.assert_loss_matches("squared", shape, "cuda", weighted=True, steps=1)


@pytest.mark.slow
def test_training_follows_eager_pytorch():
    main_job.train(steps=2, width=64)


@pytest.mark.full
@pytest.mark.parametrize("case", check.SMALL + check.TF32, ids=str)
def test_the_check_command_and_the_first_use_check_would_pass_on_a_gpu(case):
    with emulated(90, checks=True) as launched:
        assert check.error_of("triton", case) <= check.TOLERANCE * case.last_place
    expected = "weight_backward_kernel" if case.power == 1 else "pair_sum_kernel"
    assert expected in {kernel.name for kernel in launched}


def of_each_neuron(kernels, weights, order):
    grad_norm = weights[0].new_full((), 0.3)
    stored, added, shrunk = (weights.map(torch.clone) for _ in range(3))
    kernels.path_norm_backward(weights, order, grad_norm, stored, False)
    kernels.path_norm_backward(weights, order, grad_norm, added, True)
    kernels.prox_(shrunk, order, 0.05)
    return kernels.path_norm(weights, order), *stored[:3], *added[:3], *shrunk[:3]


@pytest.mark.parametrize(
    ("architecture", "language", "order", "shape"),
    cases(
        ARCHITECTURES,
        ["triton", "cuda"],
        [1, 2],
        [(75, 9, 1), (300, 17, 40), (1, 1, 1)],
        sample=[
            (90, "triton", 1, (300, 17, 40)),
            (90, "cuda", 1, (75, 9, 1)),
            (90, "cuda", 2, (300, 17, 40)),
        ],
    ),
    ids=str,
)
def test_the_norm_its_subgradient_and_prox(architecture, language, order, shape):
    with emulated(architecture):
        weights = Weights(*problem(1, *shape, device="cuda")[0][1:])
        ours = of_each_neuron(backends.load(language).neurons, weights, order)
        theirs = of_each_neuron(reference, weights, order)
        exact = of_each_neuron(reference, weights.map(torch.Tensor.double), order)
        for index, results in enumerate(zip(ours, theirs, exact, strict=True)):
            assert_as_accurate(*results, str(index), scale=1.0)
