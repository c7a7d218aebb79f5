"""Training that minimises the classification bound itself.

At level ℓ the bound's only trainable term is the ramp loss of the margins ℓ s f(x) / P, which does
not depend on the network's scale. Two things make it trainable. The loss starts as a hinge, since
on a ramp the wrong samples do not pull and the network collapses to a constant. And each input
weight is a difference of two squares, so that it shrinks in proportion to its size where Adam
would leave it jittering, at a cost in P.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet import functional
from pathnet.dispatch import checks, seeds
from pathnet.dispatch.checks import as_finite_tensor
from pathnet.kernels import internals
from pathnet.layer import TwoLayerReLU
from pathnet.optim.losses import negative_label
from pathnet.theory import bounds, exact
from pathnet.theory.certificates import certify_classifier
from pathnet.training.data.batches import generator_for
from pathnet.training.fit import FitResult
from pathnet.training.history import History

BATCH = 512
LR = 0.03
MAX_LEVELS = 8
RECORD_EVERY = 50


def fit_for_certificate(
    x: Any,
    y: Any,
    *,
    input_bound: float = 1.0,
    delta: float = 0.05,
    seed: int | None = None,
    width: int = 32,
    steps: int = 8000,
    progress: bool = True,
) -> FitResult:
    """Train a classifier for the smallest bound from `certify_classifier`, and not for accuracy.

    Short runs compare up to 8 levels ℓ of the bound, and a full run follows at the best. The bound
    holds for all networks at once, so this search does not weaken it. Ctrl-C returns the best of
    the runs that have finished.

    Args:
        x: The inputs, (n, in_features). The bound is smallest when they fill [−1, 1].
        y: The labels, (n,) or (n, 1), as 0/1 or ±1. The layer's threshold lies midway between them.
        input_bound: No entry of any possible input may lie beyond ±input_bound.
        delta: The probability, over the draw of the data, that the bound fails.
        seed: Makes the run repeatable. The default draws one from PyTorch's global generator.
        width: The number of neurons.
        steps: The steps of the full run. Each short run takes a quarter as many.
        progress: Whether to show a progress bar.

    Returns:
        A `FitResult` with the best layer, and the history of its run.

    Raises:
        ValueError: If the data or a setting are out of range, misshapen or not finite.
        TypeError: If the data are not numbers, or a setting has the wrong type.

    >>> x = 2 * torch.rand(5000, 2) - 1
    >>> layer = fit_for_certificate(x, x[:, 0] > 0, steps=100, seed=0).layer
    >>> certify_classifier(layer, x, x[:, 0] > 0).vacuous
    False
    """
    from tqdm.auto import tqdm

    bounds.check_delta(delta)
    checks.check_count("width", width)
    checks.check_count("steps", steps)
    like = torch.empty(0, device=x.device if isinstance(x, Tensor) else "cpu")
    inputs, labels = as_finite_tensor("x", x, like), as_finite_tensor("y", y, like)
    if inputs.dim() != 2 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ValueError(
            f"x has shape {tuple(inputs.shape)} and y {tuple(labels.shape)}; "
            "expected (n, in_features) and (n,)"
        )
    rho = bounds.rademacher_bound(1, len(inputs), inputs.shape[1], input_bound)
    exact.check_bounded(inputs, input_bound)
    threshold, signs = (negative_label(labels) + 1) / 2, labels.flatten().gt(0) * 2.0 - 1
    seed = seeds.checked(seed)

    # Past the last level, the complexity term alone is worse than a coin.
    levels = sorted(
        {round(level) for level in np.geomspace(1, max(1, 0.25 / rho), MAX_LEVELS).tolist()}
    )
    short = math.ceil(steps / 4)
    bar = tqdm(total=short * len(levels) + steps, unit="step", disable=not progress)
    with bar, internals.no_autocast():  # autocast's cached weights would go stale

        def attempt(level: int, steps: int) -> tuple[float, int, FitResult]:
            generator = generator_for(seed, level)
            result = _train(inputs, signs, threshold, level, width, steps, generator, bar.update)
            certificate = certify_classifier(
                result.layer, x, y, input_bound=input_bound, delta=delta
            )
            return certificate.bound, certificate.level or level, result

        found, interrupted = [], False
        try:
            for level in levels:
                found.append(attempt(level, short))
            found.append(attempt(min(found, key=itemgetter(0))[1], steps))
        except KeyboardInterrupt:
            if not found:
                raise
            interrupted = True
            warnings.warn("interrupted; this is the best layer so far", stacklevel=2)
    return replace(min(found, key=itemgetter(0))[2], interrupted=interrupted)


@torch.inference_mode(False)
@torch.enable_grad()
def _train(
    x: Tensor,
    signs: Tensor,
    threshold: float,
    level: int,
    width: int,
    steps: int,
    generator: torch.Generator,
    on_step: Callable[[], object],
) -> FitResult:
    """Train one network for the bound at this level. `signs` holds the labels as ±1."""
    (n, d), history = x.shape, History()
    roots = 0.1 * torch.randn(2, width, d + 1, generator=generator, device="cpu")
    roots = roots.to(x).requires_grad_()
    outputs = torch.randn(1, width, generator=generator, device="cpu").to(x).requires_grad_()
    optimizer = torch.optim.Adam([roots, outputs], LR, fused=True)

    def weights() -> tuple[Tensor, Tensor, Tensor]:
        positive, negative = roots.square()
        rows, biases = (positive - negative).split([d, 1], 1)
        return rows.contiguous(), biases.flatten().contiguous(), outputs

    for step in range(steps):
        done = step / steps
        optimizer.param_groups[0]["lr"] = LR * min(1, (1 - done) / 0.4)
        sharpness, clipping = 5 * 7**done, min(1, max(0, (done - 0.2) / 0.4))
        rows = torch.randint(n, (BATCH,), generator=generator, device="cpu").to(x.device)
        output, norm = functional.two_layer_relu(x.index_select(0, rows), *weights())
        margins = output[:, 0] * signs[rows] * (level / norm)
        loss = (
            F.softplus(1 - margins, sharpness) - clipping * F.softplus(-margins, sharpness)
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        on_step()
        if (step + 1) % RECORD_EVERY == 0 or step + 1 == steps:
            history.add(step + 1, loss.item(), level, width)

    with torch.no_grad():  # at norm ℓ, the margin is the output itself
        rows, biases, _ = weights()
        scale = level / functional.path_norm(rows, biases, outputs)
        layer = TwoLayerReLU.from_weights(
            rows, biases.clone(), outputs * scale, x.new_tensor([threshold])
        )
    return FitResult(layer, history, steps)
