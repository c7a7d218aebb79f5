"""Each of PyTorch's private names still means what pathnet takes it to mean."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.optim import optimizer
from torch.utils.flop_counter import FlopCounterMode

from pathnet.kernels import internals

X = torch.ones(2, 2)


def inside(run, question):
    """The answer to the question within a function that `run` calls."""
    answers = []
    run(lambda x: answers.append(question()) or x + 1)
    return answers[0]


def under(context):
    def run(function):
        with context():
            function(X)

    return run


def test_autocast():
    assert not internals.any_autocast()
    with torch.autocast("cpu", torch.bfloat16):
        with internals.no_autocast():
            assert (internals.any_autocast(), (X @ X).dtype) == (False, torch.float32)
        assert (internals.any_autocast(), (X @ X).dtype) == (True, torch.bfloat16)


def test_labelled():
    with torch.profiler.profile() as profiler, internals.labelled("a name"):
        X.sum()
    assert [event.cpu_parent.name for event in profiler.events() if event.name == "aten::sum"] == [
        "a name"
    ]


def test_has_storage():
    found = []
    torch.vmap(lambda row: found.append(internals.has_storage(row)) or row)(X)
    assert (internals.has_storage(X), found) == (True, [False])


def test_copy_each():
    copies = [torch.zeros(2, 2), torch.zeros(3, dtype=torch.long)]
    internals.copy_each_(copies, [X, torch.arange(3)])
    assert [copy.tolist() for copy in copies] == [X.tolist(), [0, 1, 2]]


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_allows_tf32(precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    allowed, matmul.fp32_precision = internals.allows_tf32(), before
    assert allowed == (precision == "tf32")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("run", "is_functorch"),
    [
        (lambda function: torch.vmap(function)(X), True),
        (under(forward_ad.dual_level), False),
        (under(lambda: FlopCounterMode(display=False)), False),
        (lambda function: torch.jit.trace(function, X, check_trace=False), False),
    ],
)
def test_transforms(run, is_functorch):
    assert inside(run, internals.is_transformed)
    assert inside(run, internals.in_functorch) == is_functorch
    assert not internals.is_transformed()


class Asking(torch.nn.Module):
    def forward(self, x):
        return x + internals.is_exporting()


def test_is_exporting():
    assert torch.export.export(Asking(), (X,)).module()(X).equal(X + 1)
    assert torch.compile(Asking(), backend="eager", fullgraph=True)(X).equal(X)


def test_is_awaited():
    answers = []

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *terms):
            return sum(terms)

        @staticmethod
        def backward(ctx, g):
            answers.append([internals.is_awaited(node) for node, _ in ctx.next_functions])
            return g, g, g

    leaf, other = (torch.ones((), requires_grad=True) for _ in range(2))
    total = Sum.apply(leaf, inner := 2 * other, torch.ones(()))
    for inputs in (leaf, inner, other):
        torch.autograd.grad(total, inputs, retain_graph=True)
    total.backward(inputs=leaf, retain_graph=True)
    total.backward()
    assert answers == [[1, 0, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]]


def test_constant_when_compiled():
    untraceable = mock.Mock(return_value=3)
    constant = internals.constant_when_compiled(lambda: untraceable())
    compiled = torch.compile(lambda x: x * constant(), backend="eager", fullgraph=True)
    assert [compiled(X).sum() for _ in "ab"] == [12, 12]
    assert untraceable.call_count == 1


def test_leaves_and_dispatch_mode():
    class Noting(internals.DispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            return torch.tensor(len(internals.leaves(arguments)))

    with Noting():
        count = torch.cat([X, X, X], 1)
    assert count == 4


def test_has_saved_tensor_hooks():
    assert not internals.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()


def test_uncompiled():
    module = torch.nn.ReLU()
    assert internals.uncompiled(module) == (module, False)
    assert internals.uncompiled(torch.compile(module, backend="eager")) == (module, True)
    module.compile(backend="eager")
    assert internals.uncompiled(module) == (module, True)


def test_step_is_watched():
    sgd = torch.optim.SGD([torch.nn.Parameter(X)])
    for register in (
        sgd.register_step_pre_hook,
        sgd.register_step_post_hook,
        optimizer.register_optimizer_step_pre_hook,
        optimizer.register_optimizer_step_post_hook,
        lambda _: torch.profiler.profile(),
    ):
        assert not internals.step_is_watched(sgd)
        with register(print):
            assert internals.step_is_watched(sgd)
