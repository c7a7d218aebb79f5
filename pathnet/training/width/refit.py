"""A damped Gauss-Newton step on the output weights.

Neurons with nearby kinks nearly cancel, and fine detail lies in just those differences, along
which Adam crawls.
"""

import torch
from torch import Generator, Tensor

from pathnet.kernels import reference
from pathnet.optim import losses
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

MOST_NEURONS = 256
"""A wider layer has this many refitted at a time."""

DAMPINGS, LENGTHS = (1e-2, 1e-4, 1e-6), (1.0, 0.3, 0.1)


def refitted(neurons: Neurons, objective: Objective, generator: Generator) -> Neurons:
    """Return the neurons with the best output weights tried, or unchanged if none helps."""
    y, norm = objective.output_and_norm(neurons.weights)
    order = torch.randperm(neurons.width, generator=generator, device="cpu")
    chosen = order[:MOST_NEURONS].to(y.device)
    weights, grad_y = neurons.weights.neurons(chosen), objective.grad_y(y)
    incoming, outgoing = objective.mass_factors(weights)
    units, masses = incoming.where(incoming > 0, 1), incoming * outgoing
    hidden = reference.activations(objective.samples.x, weights, objective.power).div_(units)
    outputs, price = weights.output_weight * units, objective.penalty.gradient(norm)
    outward = outputs.sign() if objective.order == 1 else (outputs / masses).nan_to_num(0, 0, 0)
    gradient = hidden.T @ grad_y + price * outward.T
    rows = hidden * _curvatures(objective, y, grad_y).sqrt()[:, None]
    gram = rows.T @ rows
    # The penalty counts as the parabola that touches it, but a light neuron is free to grow.
    stiffness = (price / masses.clamp(min=masses.mean() / 10)).nan_to_num(0, 0)
    scales, others = gram.diagonal() + gram.diagonal().mean() / 1000, norm - masses.sum()

    least, best = float(objective.value(y, norm)), None
    for damping in DAMPINGS:
        factor, failed = torch.linalg.cholesky_ex(gram + torch.diag(stiffness + damping * scales))
        if failed:
            break
        change, found = -torch.cholesky_solve(gradient, factor), False
        moved = hidden @ change
        for length in LENGTHS:
            candidate = outputs + length * change.T
            new_norm = others + torch.linalg.vector_norm(candidate, objective.order, 0).sum()
            if (value := float(objective.value(y + length * moved, new_norm))) < least:
                least, best, found = value, candidate, True
            elif found:
                break
        if not found:
            break
    if best is None:
        return neurons
    columns = neurons.weights.output_weight.index_copy(1, chosen, best / units)
    return Neurons(neurons.tensors | {"output_weight": columns})


def _curvatures(objective: Objective, y: Tensor, grad_y: Tensor) -> Tensor:
    """Return each row's curvature as if its loss were a square, gradient² / (2 loss), or more."""
    n, (_, target, weight) = len(y), objective.samples
    weight = y.new_ones(n) if weight is None else weight
    terms = losses.terms_of(objective.loss, y, target).abs()
    if terms.dim() == 0 or len(terms) != n:
        own = (grad_y.square().sum() / (2 * n * terms.mean())).expand(n)
    else:
        own = grad_y.square().sum(1) * n / (2 * terms.reshape(n, -1).mean(1) * weight)
    own = own.nan_to_num(0, 0)
    return own + own.sum() / 100 * weight / weight.sum()
