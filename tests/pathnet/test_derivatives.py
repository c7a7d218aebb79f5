"""Second and third derivatives on each route, against autograd through eager PyTorch."""

import functools
import itertools
import math
import random
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pathnet
from pathnet import functional
from pathnet.dispatch import autograd
from pathnet.dispatch.derivatives import stored
from pathnet.kernels import passes
from pathnet.kernels.contract import Weights
from pathnet.kernels.cpu.backend import CpuKernels
from pathnet.kernels.planning import defaults
from tests.oracle import assert_as_accurate, fused, problem, to
from tests.pathnet.test_powers import eager

F32, F64 = torch.float32, torch.float64

# The route, the outputs and the power.
WAYS = [("mask", 1, 1), ("dense", 3, 1), ("sparse", 3, 1), ("products", 1, 1), ("products", 2, 3)]
WAYS += [("products", 1, 2)]
WAYS += [("streamed", k, power) for k in (1, 3) for power in (1, 2, 3, 4)]
each_way = pytest.mark.parametrize(("route", "k", "power"), WAYS)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(autograd, "ASKING_WORK", 0)
    monkeypatch.setattr(stored, "LINKED_WORK", 0)


def three_orders(function, tensors, **options):
    """Each order's gradients are paired with integers, and differentiated in turn."""
    leaves = [t if t is None else t.detach().requires_grad_() for t in tensors]
    present, draws = [t for t in leaves if t is not None], torch.Generator().manual_seed(1)
    y, norm = function(*leaves, **options)
    results, found = [y * y, norm], []
    for order in range(3):
        grad_outputs = [torch.randint(-1, 2, r.shape, generator=draws).to(r) for r in results]
        total = (
            sum(
                (r * grad_output).sum()
                for r, grad_output in zip(results, grad_outputs, strict=True)
            )
            + norm
        )
        results = grad(total, present, create_graph=order < 2, materialize_grads=True)
        found += [r.detach() for r in results]
    return found


def assert_three_orders(tensors, **options):
    cases = (fused, tensors), (eager, tensors), (eager, to(tensors, F64))
    results = [three_orders(function, given, **options) for function, given in cases]
    for index, (ours, theirs, exact) in enumerate(zip(*results, strict=True)):
        if ours.dtype == F64:
            assert_close(ours, exact, rtol=0, atol=1e-13 * max(1, exact.abs().max()))
        else:  # a few elements can be small by luck, as can PyTorch's error in them
            scale = max(r.abs().max() for r in results[2]) if exact.numel() < 32 else 0.0
            assert_as_accurate(ours, theirs, exact, index, scale)


@each_way
@pytest.mark.parametrize("biases", [(True, True), (False, False)], ids=str)
def test_three_orders(route, k, power, biases, monkeypatch):
    monkeypatch.setattr(stored, "LINKED_WORK", 37 * 53)  # which the last shape does not reach
    with pathnet.use_route(route):
        for dtype in [F32, F64] if route in ("streamed", "products") else [F32]:
            for n, d, norm in (37, 1, "l1"), (37, 5, "l2"), (3, 4, "l1"):
                tensors, _ = problem(n, d, 53, k, dtype=dtype, biases=biases)
                assert_three_orders(tensors, power=power, norm=norm)


@each_way
def test_three_orders_with_an_output_scale(route, k, power):
    with pathnet.use_route(route):
        assert_three_orders(problem(37, 5, 53, k)[0], power=power, output_scale=0.3)


def test_three_orders_from_few_active_pairs():
    tensors, _ = problem(37, 5, 53, 3)
    tensors[2] -= 3
    with pathnet.use_route("sparse"):
        assert "sparse_forward" in calls(assert_three_orders, tensors)


def input_gradient(u, x):
    return grad(u.sum(), x, create_graph=True)[0]


def ritz(function, x, *weights):
    return input_gradient(function(x, *weights)[0], x).square().sum()


def laplacian(function, x, *weights):
    first = input_gradient(function(x, *weights)[0], x)
    return (sum(input_gradient(first[:, i], x)[:, i] for i in range(x.shape[1])) + 1).square().sum()


def gradient_norm(function, x, *weights):
    found = grad(function(x, *weights)[0].square().sum(), weights, create_graph=True)
    return sum(g.square().sum() for g in found)


def leaves_of(*shape, **options):
    return [t.requires_grad_() for t in problem(*shape, **options)[0]]


@each_way
@pytest.mark.parametrize("loss", [ritz, laplacian, gradient_norm])
def test_a_derivative_that_vanishes_is_zero_as_in_eager(route, k, power, loss):
    """And not None, which `autograd.grad` would refuse."""
    leaves = leaves_of(9, 2, 20, k)
    with pathnet.use_route(route):
        ours, theirs = (
            grad(loss(functools.partial(f, power=power), *leaves), leaves, allow_unused=True)
            for f in (fused, eager)
        )
    for found, right in zip(ours, theirs, strict=True):
        if right is None:
            assert found is None or not found.any()
        else:
            assert_close(found, right, rtol=0, atol=1e-5 * right.abs().max())


@each_way
def test_what_is_not_finite_in_eager_is_not_finite(route, k, power):
    cases = itertools.product([ritz, laplacian, gradient_norm], [math.nan, math.inf], range(4))
    for loss, bad, spoiled in cases:
        leaves = leaves_of(6, 2, 9, k)
        leaves[spoiled].detach().view(-1)[-1] = bad
        with pathnet.use_route(route):
            ours, theirs = (
                grad(
                    loss(functools.partial(f, power=power), *leaves), leaves, materialize_grads=True
                )
                for f in (fused, eager)
            )
        for index, (left, right) in enumerate(zip(ours, theirs, strict=True)):
            assert not (left.isfinite() & ~right.isfinite()).any(), (loss, bad, spoiled, index)


@pytest.mark.parametrize(
    ("route", "k", "power"), [*WAYS[:6], ("streamed", 1, 3), ("streamed", 3, 2)]
)
def test_batched_gradients_checkpoints_and_strides(route, k, power):
    x, *weights = leaves_of(5, 3, 20, k)

    def results(function):
        def u(x):
            return function(x * weights[0][0], *weights, power=power)[0].square()

        hessian = torch.autograd.functional.hessian(lambda x: u(x).sum(), x, vectorize=True)
        first, recomputed = (
            input_gradient(u(x), x),
            input_gradient(checkpoint(u, x, use_reentrant=False), x),
        )
        grad_outputs = torch.arange(30.0).view(3, 2, 5).permute(1, 2, 0)
        mapped = torch.vmap(
            lambda grad_output: grad(first, weights, grad_output, retain_graph=True)
        )(grad_outputs)
        return hessian, *mapped, *grad(recomputed, weights, torch._neg_view(grad_outputs[0]))

    with pathnet.use_route(route):
        for ours, theirs in zip(results(fused), results(eager), strict=True):
            assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max())


@pytest.mark.parametrize(("route", "k"), [("mask", 1), ("dense", 3)])
def test_autocast(route, k):
    tensors = to(problem(40, 9, 70, k, dtype=torch.bfloat16)[0], F32)

    def results(function, tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        narrow = torch.autocast("cpu", torch.bfloat16)(function)
        return grad(ritz(narrow, *leaves) + gradient_norm(narrow, *leaves), leaves)

    with pathnet.use_route(route):
        found = results(fused, tensors), results(eager, tensors), results(eager, to(tensors, F64))
    for ours, theirs, exact in zip(*found, strict=True):
        assert ours.dtype == F32
        assert_as_accurate(ours.bfloat16(), theirs.bfloat16(), exact)


def test_the_dense_route_streams_its_derivatives_or_recomputes(monkeypatch):
    monkeypatch.setattr(passes, "KEPT_ACTIVATIONS", 16 * 53)
    for streams in (False, True):
        monkeypatch.setattr(defaults, "streams_derivatives", lambda *_, s=streams: s)
        tensors, _ = problem(37 + streams, 4, 53, 3)
        with pathnet.use_route("dense"):
            assert ("pair_sum" in calls(assert_three_orders, tensors)) == streams


@pytest.mark.parametrize("route", ["dense", "sparse", "products"])
def test_a_hessian_product_multiplies_by_x_as_often_as_eager(route):
    """The forward's matmul aside, since a fused route runs its own."""
    x, *weights = leaves_of(9, 5, 20, 3)

    def matmuls(function):
        loss = function(x.detach(), *weights)[0].square().sum()
        with torch.profiler.profile(record_shapes=True) as profiler:
            grad(grad(loss, weights, create_graph=True), weights, weights)
        shapes = [event.input_shapes for event in profiler.events() if event.name == "aten::mm"]
        wide = [pair for pair in shapes if 5 in pair[0] + pair[1]]
        return len(wide), [e.name for e in profiler.events()].count("pathnet::layer_backward")

    with pathnet.use_route(route):
        assert matmuls(fused) == matmuls(eager) == (3, 0)


def test_a_saved_tensor_hook_sees_nothing_but_the_activations_at_full_size():
    sizes, leaves = [], leaves_of(9, 2, 20, 3)
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.shape) or t, lambda t: t
    )
    with pathnet.use_route("products"), hooks:
        fused(*leaves)
    assert sizes.count((9, 20)) == 1


def test_dropout_is_the_same_with_and_without_the_link():
    tensors, _ = problem(9, 2, 20, 3, dtype=F64)

    def dropped(x, *weights):
        torch.manual_seed(1)
        return functional.evaluate(x, Weights(*weights), 1, 0.5)

    with pathnet.use_route("products"):
        linked = three_orders(dropped, tensors)
        with torch.autograd.graph.save_on_cpu():
            assert_close(three_orders(dropped, tensors), linked)


@each_way
def test_only_the_output_weights_train(route, k, power):
    x, b, c, a, _ = problem(9, 2, 20, k)[0]

    def product(function):
        loss = function(x, b, c, a.requires_grad_(), power=power)[0].square().sum()
        return grad(grad(loss, a, create_graph=True), a, a.detach())[0]

    with pathnet.use_route(route):
        ours, theirs = product(fused), product(eager)
    assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max())


def calls(function, *arguments):
    """The CPU's kernels that it runs."""
    with mock.patch.object(CpuKernels, "call", autospec=True, side_effect=CpuKernels.call) as spy:
        function(*arguments)
    return [call.args[1].removeprefix("pathnet_") for call in spy.call_args_list]


@pytest.mark.parametrize("graph", [False, True])
def test_a_gradient_that_a_pass_does_not_need_is_not_computed(graph):
    x, *weights = leaves = leaves_of(9, 2, 20)
    with pathnet.use_route("streamed"):
        y = fused(*leaves, power=3)[0].sum()
    take = functools.partial(grad, retain_graph=True, create_graph=graph)
    assert [len(calls(take, y, inputs)) for inputs in (x, weights, leaves)] == [1, 1, 2]
    energy = input_gradient(y, x).square().sum()
    assert [len(calls(take, energy, inputs)) for inputs in (x, weights[2], leaves[:4])] == [1, 1, 3]


@pytest.mark.parametrize(("route", "power"), [("mask", 1), ("streamed", 2)])
def test_no_order_makes_an_array_of_all_pairs(route, power):
    tensors, (n, m) = problem(700, 2, 900)[0], (700, 900)
    with pathnet.use_route(route), torch.profiler.profile(profile_memory=True) as profiler:
        three_orders(fused, tensors, power=power)
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < n * m / 4


def test_a_weight_that_changes_before_the_second_pass_is_refused():
    for route in ("mask", "streamed", "products"):
        x, *weights = leaves_of(9, 2, 20)
        with pathnet.use_route(route):
            energy = ritz(fused, x, *weights)
        weights[0].detach().add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            energy.backward()


def flatten_and_edit(function, tensors, draws):
    """Takes three orders of gradients, each of a random few of the last, and edits them in place.

    The result's gradient is a leaf too, as in a Jacobian-vector product by two backward passes.
    """
    y, norm = function(*tensors)
    grad_y = torch.ones_like(y).requires_grad_()
    leaves, found = [*tensors, grad_y], []
    results = draws.choice([[y * grad_y], [y * y], [norm], [y * grad_y, norm]])
    for order in range(3):
        total = sum(draws.choice([torch.sum, lambda r: r.square().sum()])(r) for r in results)
        total = total + (0 * grad_y).sum()  # keeps a graph where all else has vanished
        chosen = draws.sample(leaves, draws.randint(1, len(leaves)))
        create_graph = order < 2 and draws.random() < 0.8
        gradients = grad(total, chosen, create_graph=create_graph, materialize_grads=True)
        for index, gradient in enumerate(gradients):
            if not gradient._is_zerotensor() and not (gradient.is_leaf and gradient.requires_grad):
                gradient.view(-1)
                gradient.mul_(0.5).add_(index)
        found += [gradient.detach().clone() for gradient in gradients]
        if not create_graph:
            return found
        results = draws.sample(gradients, draws.randint(1, len(gradients)))


@pytest.mark.parametrize(("route", "k", "power"), [*WAYS, ("formula", 3, 1)])
def test_gradients_of_every_order_can_be_flattened_and_edited(route, k, power):
    for seed in range(25):
        d, options = 1 + seed % 3, {"power": power, "norm": ["l1", "l2"][seed % 2]}
        leaves = leaves_of(9, d, 20, k, seed=seed)
        with pathnet.use_route(route):
            ours, theirs = (
                flatten_and_edit(functools.partial(f, **options), leaves, random.Random(seed))
                for f in (fused, eager_with_own_gradients)
            )
        size = max(float(t.abs().max()) for t in theirs)
        assert_close(ours, theirs, rtol=0, atol=1e-4 * size + 1e-6)


@pytest.mark.parametrize("route", ["sparse", "products", "formula"])
@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_so_can_those_of_the_norm_alone_and_of_the_activity(route, norm):
    def ours(x, *weights):
        activity = functional.evaluate(x, Weights(*weights), 0, activity=True)[1]
        return activity, functional.path_norm(*weights[:3], norm=norm)

    def theirs(x, *weights):
        activity = torch.addmm(weights[1], x, weights[0].T).relu().sum(0)
        return activity, eager_with_own_gradients(x, *weights, norm=norm)[1]

    for seed in range(15):
        leaves = leaves_of(9, 2, 20, 3, seed=seed)
        with pathnet.use_route(route):
            found, expected = (
                flatten_and_edit(f, leaves, random.Random(seed)) for f in (ours, theirs)
            )
        size = max(float(t.abs().max()) for t in expected)
        assert_close(found, expected, rtol=0, atol=1e-4 * size + 1e-6)


def eager_with_own_gradients(*tensors, **options):
    """`eager` joins W and c for the norm, so that their gradients are slices of one array."""
    views = [t.view_as(t) for t in tensors]
    for view in views:
        view.register_hook(
            lambda g: None if g is None else g.clone(memory_format=torch.contiguous_format)
        )
    return eager(*views, **options)


def norm_and_ritz(function, x, *weights):
    return function(x, *weights)[1] + ritz(function, x, *weights)


COMPILED = [(*WAYS[0], norm_and_ritz), (*WAYS[1], gradient_norm), ("streamed", 1, 2, laplacian)]
COMPILED += [
    pytest.param(*way, loss, marks=pytest.mark.full)
    for way in [*WAYS[:5], ("streamed", 1, 1), ("streamed", 3, 3)]
    for loss in (norm_and_ritz, laplacian, gradient_norm)
    if (*way, loss) not in COMPILED
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("route", "k", "power", "loss"), COMPILED)
def test_compiled_autograd(route, k, power, loss):
    torch.compiler.reset()
    leaves = leaves_of(9, 2, 20, k)
    with pathnet.use_route(route):
        ours, theirs = (loss(functools.partial(f, power=power), *leaves) for f in (fused, eager))
    expected = grad(theirs, leaves, materialize_grads=True)
    captures = counters["compiled_autograd"]["captures"]
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda total: total.backward(), backend="eager")(ours)
    assert counters["compiled_autograd"]["captures"] > captures
    found = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    assert_close(found, expected, rtol=0, atol=1e-5 * max(g.abs().max() for g in expected))


@pytest.mark.parametrize(("route", "k", "power"), [*WAYS[:6], ("streamed", 3, 2)])
def test_autocast_around_the_backward_alone_changes_nothing(route, k, power):
    leaves = leaves_of(9, 2, 20, k)
    with pathnet.use_route(route):
        y = fused(*leaves, power=power)[0].sum()
    for create_graph in (False, True):
        take = functools.partial(grad, y, leaves, retain_graph=True, create_graph=create_graph)
        assert_close(torch.autocast("cpu", torch.bfloat16)(take)(), take(), rtol=0, atol=0)
