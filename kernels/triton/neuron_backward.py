"""The gradients of the hidden bias, the output weights and the output bias, handed to their rules.

A route leaves their data terms as partial sums, each part a row of k·m + m + k floats: ∂A, ∂c and
∂(output bias). This adds the parts and the subgradient. It runs last, since every other kernel
needs the old values. A program owns a block of neurons, and the first also owns the output bias.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, norms, rules
from pathnet.kernels.triton.call import Backward

TILES = launch.Tiles(32, 1, 1, 4, 1)


@triton.jit
def part_of(sums: tl.tensor, part: tl.tensor, m: int, k: int) -> tuple[tl.tensor, tl.tensor]:
    """Where a part's ∂A and ∂c begin. The output bias's gradient follows ∂c."""
    size = tl.cast(m, tl.int64) * k
    first = sums + part * (size + m + k)
    return first, first + size


@triton.jit
def put_one_output(
    sums: tl.tensor,
    part: tl.tensor,
    grad_a: tl.tensor,
    grad_c: tl.tensor,
    total: tl.tensor,
    neurons: tl.tensor,
    m: int,
) -> None:
    output_sums, bias_sums = part_of(sums, part, m, 1)
    tl.store(output_sums + neurons, grad_a, neurons < m)
    tl.store(bias_sums + neurons, grad_c, neurons < m)
    tl.store(bias_sums + m + neurons, total + tl.zeros_like(grad_c), neurons == 0)


@triton.jit
def bias_sums_of(sums: tl.tensor, parts: int, neurons: tl.tensor, m: int, k: int) -> tl.tensor:
    """The data term of ∂c, from the first `parts` parts."""
    total = tl.zeros(neurons.shape, tl.float32)
    for part in range(parts):
        total += ar.load(part_of(sums, part, m, k)[1] + neurons, neurons < m)
    return total


@launch.kernel("m", "parts", "shift_parts")
def neuron_backward_kernel(
    sums: tl.tensor,
    shifts: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    output_bias: tl.tensor,
    saved: tl.tensor,
    grad_norm: tl.tensor,
    scalars: tl.tensor,
    c_out: tl.tensor,
    c_means: tl.tensor,
    c_squares: tl.tensor,
    a_out: tl.tensor,
    a_means: tl.tensor,
    a_squares: tl.tensor,
    bias_out: tl.tensor,
    bias_means: tl.tensor,
    bias_squares: tl.tensor,
    m: int,
    k: int,
    parts: int,
    shift_parts: int,
    C_RULE: tl.constexpr,
    A_RULE: tl.constexpr,
    BIAS_RULE: tl.constexpr,
    ORDER: tl.constexpr,
    OUTPUTS: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    neurons, outputs = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS), tl.arange(0, OUTPUTS)
    live, first = neurons < m, (outputs < k) & (tl.program_id(0) == 0)
    where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & live[None, :]
    grad_a = tl.zeros((OUTPUTS, NEURONS), tl.float32)
    grad_c, grad_bias = tl.zeros((NEURONS,), tl.float32), tl.zeros((OUTPUTS,), tl.float32)
    for part in range(parts):
        output_sums, bias_sums = part_of(sums, part, m, k)
        grad_a += ar.load(output_sums + where, real)
        grad_c += ar.load(bias_sums + neurons, live)
        grad_bias += ar.load(bias_sums + m + outputs, first)

    a, c = ar.load(output_weight + where, real), tl.zeros((NEURONS,), tl.float32)
    if hidden_bias is not None:
        c = ar.load(hidden_bias + neurons, live)
    if ORDER != 0:
        p, incoming = tl.load(grad_norm), ar.load(ar.saved_norms(saved) + neurons, live)
        outgoing = norms.size(tl.sum(norms.term(a, ORDER), 0), ORDER)
        grad_c += norms.pull(p, incoming, outgoing, ORDER) * norms.direction(c, ORDER)
        grad_a += norms.pull(p, outgoing, incoming, ORDER)[None, :] * norms.direction(a, ORDER)
    shift = None
    if shifts is not None:
        shift = tl.zeros((NEURONS,), tl.float32)
        for part in range(shift_parts):
            shift += ar.load(shifts + tl.cast(part, tl.int64) * m + neurons, live)
    rules.put(
        c_out, c_means, c_squares, scalars, C_RULE, rules.HIDDEN_BIAS,
        neurons, live, c, grad_c, shift,
    )  # fmt: skip
    rules.put(
        a_out, a_means, a_squares, scalars, A_RULE, rules.OUTPUT_WEIGHT,
        where, real, a, grad_a, None,
    )  # fmt: skip
    if output_bias is not None:
        rules.put(
            bias_out, bias_means, bias_squares, scalars, BIAS_RULE, rules.OUTPUT_BIAS,
            outputs, first, ar.load(output_bias + outputs, first), grad_bias, None,
        )  # fmt: skip


def is_wanted(targets: rules.Targets) -> bool:
    return bool(targets.hidden_bias.rule or targets.output_weight.rule or targets.output_bias.rule)


def empty_sums(call: Backward, parts: int) -> Tensor:
    k, m = call.weights.output_weight.shape
    return call.x.new_empty(parts, k * m + m + k, dtype=torch.float32)


def neuron_backward(call: Backward, sums: Tensor) -> None:
    k, m = call.weights.output_weight.shape
    _, c, a, bias, scalars, _ = call.targets
    neuron_backward_kernel(
        launch.blocks(m, TILES.rows),
        TILES,
        *(sums, call.shifts, *call.weights[1:], call.saved, call.grad_norm, scalars),
        *(*c[1:], *a[1:], *bias[1:]),
        *(m, k, sums.shape[0], 0 if call.shifts is None else call.shifts.shape[0]),
        C_RULE=c.rule,
        A_RULE=a.rule,
        BIAS_RULE=bias.rule,
        ORDER=call.order,
        OUTPUTS=1 if k == 1 else ar.OUTPUTS.value,
        NEURONS=TILES.rows,
    )
