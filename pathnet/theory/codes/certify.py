"""Decode, count, invert."""

from typing import Any

import torch

from pathnet.theory import binomial, bounds, exact, targets
from pathnet.theory.codes import network
from pathnet.theory.statement import Certificate

FLOAT32 = torch.finfo(torch.float32)


def certify_code(
    code: bytes, x: Any, y: Any, *, input_bound: float = 1.0, delta: float = 0.05
) -> Certificate:
    """Bound the error rate of `decode(code)` on new data, as it runs in float32.

    Args:
        x: (n, in_features) independent rows, which the code may have been trained on.
        y: (n,) labels: 0/1 or ±1 for two classes, and class indices for more.
        input_bound: any entry beyond it is refused. It may be `math.inf`.

    >>> x = torch.rand(2000, 4)
    >>> code = fit_short_code(x, x[:, 0] > 0.5, steps=40, seed=0).code
    >>> certify_code(code, x, x[:, 0] > 0.5).beats_a_guess
    True
    """
    bounds.check_delta(delta)
    decoded, bits = network.read(code, exact.columns(x))
    layer, n = decoded.layer(), len(x)
    classes = targets.as_classes(targets.as_targets(y, x), layer.out_features)
    b, c, a, c0 = (weight.detach().double() for weight in layer.parameters())
    roundings = int((b != 0).sum(1).max()) + len(b) + 4
    underflow = roundings * FLOAT32.tiny * (2 + a.abs() @ (2 + b.abs().sum(1)))

    errors = unsafe = 0
    for rows, chunk in exact.chunks(x, b.shape[1], 2 * sum(a.shape), exact.FLOAT64):
        exact.check_bounded(chunk, input_bound, rows.start)
        output = (chunk @ b.T + c).relu() @ a.T + c0
        hidden_sizes = chunk.abs() @ b.abs().T + c.abs()
        sizes = hidden_sizes @ a.abs().T + c0.abs()
        doubt = 1.01 * roundings * 2.0**-24 * sizes + underflow
        largest = torch.cat([chunk.abs(), hidden_sizes, sizes], 1).amax(1)
        doubt[largest > FLOAT32.max / 2] = torch.inf
        errors += targets.count_errors(output, classes[rows])
        unsafe += targets.count_errors(output, classes[rows], doubt)

    free, paid = (binomial.error_bound(unsafe, n, delta, cost) for cost in (0, bits))
    return Certificate(
        "classification error",
        empirical=unsafe / n,
        complexity=paid - free,
        confidence=free - unsafe / n,
        trivial=1.0,
        norm=None,
        level=None,
        n=n,
        delta=delta,
        baseline=targets.largest_class_error(classes),
        loss="0/1 loss at float32's worst rounding",
        plain=errors / n,
        bits=bits,
    )
