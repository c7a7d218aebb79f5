"""A short code's certificate: decode it, count its errors, and invert the binomial tail."""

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
        code: The bytes of a short code, from `fit_short_code`.
        x: Independent inputs, (n, in_features). The code may have been trained on them.
        y: The labels, (n,): 0/1 or ±1 for two classes, and class indices for more.
        input_bound: An entry of x beyond ±input_bound is refused. It may be `math.inf`.
        delta: The probability, over the draw of the data, that the bound fails.

    Returns:
        A `Certificate`, whose `bound` is on the error rate.

    Raises:
        ValueError: If the code is damaged or is for another number of inputs, or if the data or a
            setting are out of range, misshapen or not finite.
        TypeError: If `code` is not bytes.

    >>> x = torch.rand(2000, 4)
    >>> code = fit_short_code(x, x[:, 0] > 0.5, steps=40, seed=0).code
    >>> certify_code(code, x, x[:, 0] > 0.5).beats_a_guess
    True
    """
    bounds.check_delta(delta)
    decoded, bits = network.read(code, exact.in_features(x))
    layer, n = decoded.layer(), len(x)
    classes = targets.as_classes(targets.as_targets(y, x), layer.out_features)
    w, c, a, c0 = (weight.detach().double() for weight in layer.parameters())
    roundings = int((w != 0).sum(1).max()) + len(w) + 4
    underflow = roundings * FLOAT32.tiny * (2 + a.abs() @ (2 + w.abs().sum(1)))

    errors = unsafe = 0
    for rows, chunk in exact.chunks(x, w.shape[1], 2 * sum(a.shape), exact.FLOAT64):
        exact.check_bounded(chunk, input_bound, rows.start)
        output = (chunk @ w.T + c).relu() @ a.T + c0
        hidden_sizes = chunk.abs() @ w.abs().T + c.abs()
        sizes = hidden_sizes @ a.abs().T + c0.abs()
        rounding_error = 1.01 * roundings * 2.0**-24 * sizes + underflow
        largest = torch.cat([chunk.abs(), hidden_sizes, sizes], 1).amax(1)
        rounding_error[largest > FLOAT32.max / 2] = torch.inf
        errors += targets.count_errors(output, classes[rows])
        unsafe += targets.count_errors(output, classes[rows], rounding_error)

    without_bits, with_bits = (binomial.error_bound(unsafe, n, delta, b) for b in (0, bits))
    return Certificate(
        "classification error",
        empirical=unsafe / n,
        complexity=with_bits - without_bits,
        confidence=without_bits - unsafe / n,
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
