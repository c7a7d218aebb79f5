"""One run that prunes and rounds a network as it trains, in units of the grid's step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pathnet import functional

BATCH = 512
STEPS_PER_RATE = 20
"""The schedules change once in this many steps."""
KNEE, BITS_FOR_A_ONE = 0.6, 6
"""A weight q is taken to cost ln(1 + |q| / KNEE), scaled so that ±1 costs this many bits."""
FIRST_FREEZE = 0.7


class Recipe(NamedTuple):
    """The settings that a search compares."""

    width: int
    logit_scale: float  # multiplies the outputs in the loss; a larger one makes the grid coarser
    bit_cost: float  # the cost of a bit, in errors


@torch.inference_mode(False)
@torch.enable_grad()
def train(
    columns: Tensor,
    classes: Tensor,
    outputs: int,
    recipe: Recipe,
    steps: int,
    generator: torch.Generator,
    on_steps: Callable[[int], object],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Train integer weights and real biases, on centred columns of similar spread.

    The loss is 2 (1 − √p) for the true class's probability p, so hopeless rows pull little. The
    penalty is a concave path norm, which stands in for the code's length. Late in the run, weights
    near an integer are frozen there, and the free ones make up for them.
    """
    (n, d), m = columns.shape, recipe.width
    order = torch.arange(m, device="cpu")
    signs = torch.where(2 * order < m, 1, -1).to(columns.dtype)
    start = [
        0.3 * min(1, (150 / d) ** 0.5) * torch.randn(m, d, generator=generator, device="cpu"),
        torch.zeros(m, device="cpu"),
        signs * (order % outputs == torch.arange(outputs, device="cpu")[:, None]),
        torch.zeros(outputs, device="cpu"),
    ]
    values, counts = torch.cat([w.flatten() for w in start]).to(columns), [w.numel() for w in start]
    leaves = [
        v.view(w.shape).detach().requires_grad_()
        for v, w in zip(values.split(counts), start, strict=True)
    ]

    def per_tensor(*each: float) -> Tensor:
        return torch.cat([values.new_full((c,), v) for c, v in zip(counts, each, strict=True)])

    output_rate = 1 if outputs > 1 else 0  # a single output's weights stay at ±1
    rates, costs = per_tensor(1, 0.5, output_rate, 0.5), per_tensor(1, 0, 0.6, 0)
    costs *= recipe.bit_cost * BITS_FOR_A_ONE / math.log1p(1 / KNEE) / n
    is_integer, lr = costs > 0, 0.02 if steps >= 5000 else 0.05
    mean, square = torch.zeros_like(values), torch.zeros_like(values)
    truth = (2 * classes[:, None] - 1).to(columns) if outputs == 1 else classes[:, None]

    for first in range(0, steps, STEPS_PER_RATE):
        done, count = first / steps, min(STEPS_PER_RATE, steps - first)
        late = max(0, (done - FIRST_FREEZE) / (1 - FIRST_FREEZE))
        if late:
            near = is_integer & ((values - values.round()).abs() <= late / 1.68)
            values.copy_(values.round().where(near, values))
            rates[near] = 0
        step_sizes = rates * (lr * min(1, 1.02 - late))
        penalties, logit_scale = costs * min(1, done / 0.3), recipe.logit_scale * (1 + late / 2)
        batches = torch.randint(n, (count, min(n, BATCH)), generator=generator, device="cpu")
        for step, rows in enumerate(batches.to(columns.device), first + 1):
            output, _ = functional.two_layer_relu(columns.index_select(0, rows), *leaves)
            grad_output = _loss_gradient(output.detach() * logit_scale, truth.index_select(0, rows))
            parts = torch.autograd.grad(output, leaves, grad_output.mul_(logit_scale / len(rows)))
            gradient = torch.cat([part.flatten() for part in parts])
            gradient.addcdiv_(penalties * values.sign(), values.abs().add_(KNEE))
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square_().add_(1e-16), 0.01)
            bias_correction = math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
            values.addcdiv_(mean * step_sizes, square.sqrt(), value=-bias_correction)
        on_steps(count)
    hidden, hidden_bias, output_weight, output_bias = (leaf.detach() for leaf in leaves)
    return hidden.round(), hidden_bias, output_weight.round(), output_bias


def _loss_gradient(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the loss's gradient. The clamps avoid subnormal numbers, which are slow."""
    if logits.shape[1] == 1:
        right = logits.mul_(truth).clamp_(min=-30).sigmoid_()
        return right.sqrt().mul_(right - 1).mul_(truth)
    probabilities = logits.T.contiguous().log_softmax(0).clamp_(min=-30).exp_().T
    right = probabilities.gather(1, truth)
    return probabilities.scatter_(1, truth, right - 1).mul_(right.sqrt_()).contiguous()
