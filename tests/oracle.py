"""Test problems, the PyTorch oracle, and the one tolerance that all accuracy tests share."""

import functools
from contextlib import contextmanager

import torch
import torch.nn.functional as F

import pathnet

NAMES = ("y", "norm", "x", "hidden_weight", "hidden_bias", "output_weight", "output_bias")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PRECISIONS = {  # and a dtype that holds each one's operands
    "float32": torch.float32,
    "tf32": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


def eager(x, hidden_weight, hidden_bias, output_weight, output_bias=None, norm="l1"):
    """The layer as a user would write it. It shares no code with pathnet."""
    y = F.linear(F.relu(F.linear(x, hidden_weight, hidden_bias)), output_weight, output_bias)
    wide = torch.promote_types(hidden_weight.dtype, torch.float32)
    if norm == "l2":
        rows = (
            hidden_weight
            if hidden_bias is None
            else torch.cat([hidden_weight, hidden_bias[:, None]], 1)
        )
        return y, (output_weight.to(wide).norm(dim=0) * rows.to(wide).norm(dim=1)).sum()
    incoming = hidden_weight.to(wide).abs().sum(1)
    if hidden_bias is not None:
        incoming = incoming + hidden_bias.to(wide).abs()
    return y, (output_weight.to(wide).abs().sum(0) * incoming).sum()


fused = pathnet.functional.two_layer_relu


def problem(n, d, m, k=1, *, dtype=torch.float32, device="cpu", biases=(True, True), seed=0):
    """[x, four weights] and an output gradient, with no pre-activation near ReLU's kink."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(dtype)

    x, weight = normal(n, d), normal(m, d, scale=d**-0.5)
    bias = normal(m) if biases[0] else None
    while True:
        z = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        close = (z.abs() < 1e-5).any(1)
        if not close.any():
            break
        x[close] = normal(int(close.sum()), d) * 10
    tensors = [x, weight, bias, normal(k, m, scale=m**-0.5), normal(k) if biases[1] else None]
    return to(tensors, device), normal(n, k).to(device)


def integer_problem(n, d, m, k=1, *, device="cpu", seed=0):
    """Small integers, zeros among them: every product and sum is exact in float32."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (n, d), (m, d), (m,), (k, m), (k,), (n, k)
    *tensors, grad_y = (torch.randint(-2, 3, s, generator=generator).float() for s in shapes)
    return to(tensors, device), grad_y.to(device)


def to(tensors, *where):
    return [None if tensor is None else tensor.to(*where) for tensor in tensors]


def run(function, tensors, grad_y, grad_norm=0.25, wanted=(True,) * 5):
    """y, the norm and five gradients. A seed of None leaves that result unused."""
    leaves = [
        None if tensor is None else tensor.detach().requires_grad_(want)
        for tensor, want in zip(tensors, wanted, strict=True)
    ]
    y, norm = function(*leaves)
    roots = [] if grad_y is None else [(y, grad_y.to(y.dtype))]
    if grad_norm is not None:
        roots.append((norm, torch.full_like(norm, grad_norm)))
    if roots := [root for root in roots if root[0].requires_grad]:
        torch.autograd.backward(*zip(*roots, strict=True))
    return [y.detach(), norm.detach(), *(None if leaf is None else leaf.grad for leaf in leaves)]


def assert_as_accurate(ours, theirs, exact, name="", scale=0.0):
    """Our error is at most 3 times PyTorch's, plus 4 units in the last place.

    The units are those of the largest element, or of `scale` for a sum that may cancel.
    """
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    if exact.numel():
        unit = torch.finfo(ours.dtype).eps * max(exact.abs().max().item(), scale)
        error, their_error = ((t.double() - exact).abs().max().item() for t in (ours, theirs))
        assert error <= 3 * their_error + 4 * unit, f"{name}: {error:.3g} against {their_error:.3g}"


def assert_matches_eager(tensors, grad_y, *options, function=fused, norm="l1", **keywords):
    plain = functools.partial(eager, norm=norm)
    function = function if norm == "l1" else functools.partial(function, norm=norm)
    ours = run(function, tensors, grad_y, *options, **keywords)
    theirs = run(plain, tensors, grad_y, *options, **keywords)
    exact = run(plain, to(tensors, torch.float64), grad_y, *options, **keywords)
    for name, *results in zip(NAMES, ours, theirs, exact, strict=True):
        if results[1] is None:
            assert results[0] is None, name
        else:
            # With a few elements, both PyTorch's error and the value can be small by luck. The
            # terms of each sum are of order one.
            assert_as_accurate(*results, name, scale=1.0 if results[2].numel() < 32 else 0.0)


@contextmanager
def tf32_allowed(allowed=True):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def assert_matches_eager_in(precision, *shape, norm="l1", device="cpu"):
    """A CPU has no TF32. It has float16's ten bits, so eager float16 gives its measure."""
    tensors, grad_y = problem(*shape, dtype=PRECISIONS[precision], device=device)
    if precision != "tf32":
        return assert_matches_eager(tensors, grad_y, norm=norm)
    tensors[3:], grad_y = [1.0003 * t.float() for t in tensors[3:]], 1.0003 * grad_y.float()
    plain = functools.partial(eager, norm=norm)
    with tf32_allowed():
        ours = run(functools.partial(fused, norm=norm), to(tensors, torch.float32), grad_y)
    theirs, exact = (run(plain, to(tensors, d), grad_y) for d in (torch.float16, torch.float64))
    for name, found, half, right in zip(NAMES, ours, theirs, exact, strict=True):
        assert found.dtype == torch.float32, name
        assert_as_accurate(found.to(half), half, right, name, 1.0 if right.numel() < 32 else 0.0)


def assert_equal(ours, theirs):
    for index, (left, right) in enumerate(zip(ours, theirs, strict=True)):
        assert left is right is None or torch.equal(left, right), index


def layer_of(tensors, norm="l1"):
    copies = (t if t is None else t.clone() for t in tensors[1:])
    return pathnet.TwoLayerReLU.from_weights(*copies, norm=norm)


def assert_exact_in_layer_and_step(tensors, grad_y):
    """On small integers. With both betas 0, Adam's first moment is the gradient itself."""
    exact = to(run(eager, to(tensors, torch.float64), grad_y), torch.float32)
    assert_equal(run(fused, tensors, grad_y), exact)
    layer = layer_of(tensors)
    optimizer = pathnet.FusedAdam(layer, penalty=0.25, betas=(0.0, 0.0))
    optimizer.train_step(tensors[0], grad_y, lambda y, g: (y * g).sum())
    assert_equal([optimizer.state[p]["exp_avg"] for p in layer.parameters()], exact[3:])


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
