"""All that lies between a step's forward and its backward, for a built-in loss, in one launch.

The first program adds up the norm, and writes its gradient and the step's scalars. Each other one
takes blocks of samples in turn. It adds up their y, writes the loss's gradient g and the mask
route's operands, and checks that x, g and the loss are finite. With few samples, several programs
take the same block, and each takes a group of its inputs.

No program waits for another: each leaves its part of the loss and of the check in `rules`' scalars.
The loss is chosen at run time, so one compiled kernel serves them all.
"""

from typing import NamedTuple

import torch

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, operand, rules
from pathnet.kernels.triton.call import Backward, Parts
from pathnet.kernels.triton.launch import Pointer
from pathnet.kernels.triton.mask.samples import Operands, put_table

# Samples by inputs, and the parts of y that are loaded at a time. The operands need whole words.
MASK_CONFIG = launch.Config(32, 128, 64, 8, 1)
DENSE_CONFIG = launch.Config(8, 256, 32, 8, 1)

SQUARED, TRUNCATED_SQUARED, LOGISTIC, HINGE, CROSS_ENTROPY = map(tl.constexpr, range(5))


class BatchLoss(NamedTuple):
    """The contract's `BatchLoss`, with pointers for its tensors."""

    loss: tuple[int, float]
    target: Pointer
    sample_weight: Pointer | None
    penalty: Pointer
    allowance: float


@triton.jit
def _logistic(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return ln(1 + eᶻ) and its derivative."""
    small = tl.exp(-tl.abs(z))
    whole = 1 + small
    # The quotient makes up for the digits that `whole` has lost.
    log1p = tl.where(
        whole == 1, small, tl.log(whole) * small / tl.where(whole == 1, 1.0, whole - 1)
    )
    return ar.relu(z) + log1p, tl.where(z >= 0, 1.0, small) / whole


@triton.jit
def _cross_entropy(y: tl.tensor, target: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    y = tl.where(real, y, -float("inf"))
    shifted = y - tl.max(y, 1)[:, None]
    powers = tl.exp(shifted)
    total = tl.sum(powers, 1)[:, None]
    return (tl.log(total) - shifted) * target, powers / total * tl.sum(target, 1)[:, None] - target


@triton.jit
def _terms(
    y: tl.tensor, target: tl.tensor, real: tl.tensor, kind: int, parameter: float
) -> tuple[tl.tensor, tl.tensor]:
    """Return the loss's terms and their derivatives in y, as pathnet/optim/losses.py has them."""
    error, flip = y - target, tl.where(target > 0, -1.0, 1.0)
    terms, derivatives = error * error, 2 * error
    if kind == TRUNCATED_SQUARED:
        terms = tl.minimum(terms, parameter * parameter, propagate_nan=tl.PropagateNan.ALL)
        derivatives *= tl.where(tl.abs(error) <= parameter, 1.0, 0.0)
    elif kind == LOGISTIC:
        terms, derivatives = _logistic(flip * y)
        derivatives *= flip
    elif kind == HINGE:
        terms = ar.relu(parameter + flip * y)
        derivatives = tl.where(terms > 0, flip, 0.0)
    elif kind == CROSS_ENTROPY:
        terms, derivatives = _cross_entropy(y, target, real)
    return terms, derivatives


@triton.jit
def _one_hot(labels: tl.tensor, outputs: tl.tensor, k: int) -> tl.tensor:
    """A label that is no class gives NaN, so that the step is skipped."""
    ones = tl.where(labels[:, None] == outputs[None, :], 1.0, 0.0)
    return tl.where(((labels >= 0) & (labels < k))[:, None], ones, float("nan"))


@launch.Kernel
def loss_kernel(
    partial: tl.tensor,
    output_bias: tl.tensor,
    x: tl.tensor,
    targets: tl.tensor,
    labels: tl.tensor,
    sample_weight: tl.tensor,
    penalty: tl.tensor,
    grad_y: tl.tensor,
    grad_norm: tl.tensor,
    x_out: tl.tensor,
    table: tl.tensor,
    settings: tl.tensor,
    w_count: tl.tensor,
    c_count: tl.tensor,
    a_count: tl.tensor,
    bias_count: tl.tensor,
    scalars: tl.tensor,
    n: int,
    d: int,
    k: int,
    parts: int,
    walkers: int,
    groups: int,
    has_labels: int,
    has_weights: int,
    kind: int,
    parameter: float,
    mean_factor: float,
    allowance: float,
    output_scale: float,
    D_ALIGN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_y.dtype.element_ty
    d, size, programs = ar.multiple_of(d, D_ALIGN), tl.cast(n, tl.int64) * k, 1 + walkers * groups
    if tl.program_id(0) == 0:
        first = tl.arange(0, 1)
        norm = output_scale * ar.sum_parts(partial + size + first, first == 0, parts, size + 1, 256)
        tl.store(grad_norm + first, tl.where(norm > allowance, tl.load(penalty), 0.0))
        rules.put_scalars(scalars, settings, w_count, c_count, a_count, bias_count)
        rules.put_check(scalars, 0.0, tl.sum(0 * norm), programs)
    else:
        walker, group = (tl.program_id(0) - 1) // groups, (tl.program_id(0) - 1) % groups
        outputs = tl.arange(0, OUTPUTS)
        real = (outputs < k)[None, :]
        losses = tl.zeros((SAMPLES, OUTPUTS), tl.float32)
        g_checks, x_checks = tl.zeros_like(losses), tl.zeros((SAMPLES, INPUTS), tl.float32)
        for block in range(walker, tl.cdiv(n, SAMPLES), walkers):
            samples = block * SAMPLES + tl.arange(0, SAMPLES)
            live = samples < n
            at, present = ar.offsets(samples, k, outputs), live[:, None] & real
            target = ar.load(targets + at, present & (has_labels == 0))
            if OUTPUTS > 1:
                own_labels = tl.load(labels + samples, live & (has_labels != 0), 0)
                target = tl.where(has_labels != 0, _one_hot(own_labels, outputs, k), target)
            weight = tl.load(sample_weight + samples, live & (has_weights != 0), 1.0) * mean_factor

            y = output_scale * ar.sum_parts(partial + at, present, parts, size + 1, PARTS)
            if output_bias is not None:
                y += ar.load(output_bias + outputs[None, :], real)
            terms, derivatives = _terms(y, target, real, kind, parameter)
            losses += tl.where(present, terms * weight[:, None], 0.0)
            g = ar.rounded(tl.where(present, derivatives * weight[:, None], 0.0), dtype)
            tl.store(grad_y + at, g, present & (group == 0))
            g_checks += 0 * g.to(tl.float32)
            if table is not None:
                if group == 0:
                    put_table(table, tl.reshape(g, (SAMPLES,)), samples, n, dtype)

            for first_input in range(group * INPUTS, d, groups * INPUTS):
                inputs = first_input + tl.arange(0, INPUTS)
                inside = live[:, None] & (inputs < d)[None, :]
                rows = ar.load(x + ar.offsets(samples, d, inputs), inside)
                x_checks += 0 * rows
                if x_out is not None:
                    if table is None:
                        operand.put(x_out, rows * g, samples, inputs, n, d, "split")
                    else:
                        operand.put(x_out, rows, samples, inputs, n, d, "transposed")
        own_loss = tl.where(group == 0, tl.sum(losses), 0.0)
        rules.put_check(scalars, own_loss, tl.sum(g_checks) + tl.sum(x_checks), programs)


def loss(call: Backward, partial: Parts, batch_loss: BatchLoss, operands: Operands) -> None:
    """Add the launch that reads the forward's `partial` outputs, and fills `operands`."""
    (n, d, _, k), (kind, parameter), step = call.sizes, batch_loss.loss, call.targets.step
    assert step is not None
    config, most = DENSE_CONFIG if call.setup.dense else MASK_CONFIG, rules.CHECKS.value - 1
    walkers = min(launch.blocks(n, config.rows), most)
    groups = min(launch.blocks(d, config.columns), most // walkers)
    has_labels = batch_loss.target.dtype == torch.int64
    # An array that is absent is never read. Another of the same dtype stands in for it.
    targets = batch_loss.penalty if has_labels else batch_loss.target
    labels = batch_loss.target if has_labels else step.skipped
    x_out = None if call.setup.tiling.precision == "half" else operands.x
    mean_factor = 1 / (n if kind == CROSS_ENTROPY.value else n * k)
    call.launches.add(
        loss_kernel,
        1 + walkers * groups,
        config,
        *(partial.data, call.layer.output_bias, call.layer.x, targets, labels),
        *(batch_loss.sample_weight or batch_loss.penalty, batch_loss.penalty),
        *(call.grad_y, call.grad_norm, x_out, operands.table),
        *(step.settings, *step.counts, call.targets.scalars),
        *(n, d, k, partial.number, walkers, groups),
        *(int(has_labels), int(batch_loss.sample_weight is not None), kind, float(parameter)),
        *(mean_factor, float(batch_loss.allowance), call.setup.output_scale),
        D_ALIGN=launch.alignment(d),
        OUTPUTS=ar.OUTPUTS.value if call.setup.dense else 1,
        SAMPLES=config.rows,
        INPUTS=config.columns,
        PARTS=config.depth,
    )
