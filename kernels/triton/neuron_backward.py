"""The last kernel of a backward: the gradients of the two biases and of the output weights.

A route leaves their data terms as partial sums, each part a row of k·m + m + k floats: ∂A, ∂c and
∂(output bias). This kernel adds the parts and the subgradient, and hands each gradient to its rule.
It runs last, since every other kernel needs the old values. Where the samples were split, it first
adds the parts of the hidden weights' matmul, and finishes their gradient too.

A program owns a block of neurons. The first also owns the output bias, and closes a step.
"""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import epilogue, launch, norms, rules
from pathnet.kernels.triton.call import Backward, Parts

# Neurons by inputs, and the parts that are loaded at a time.
CONFIG = launch.Config(32, 1, 8, 4, 1)
SPLIT_CONFIG = launch.Config(4, 128, 8, 8, 1)


@triton.jit
def part_of(sums: tl.tensor, part: tl.tensor, m: int, k: int) -> tuple[tl.tensor, tl.tensor]:
    """Return where a part's ∂A and ∂c begin. The output bias's gradient follows ∂c."""
    first = sums + part * _part_size(m, k)
    return first, first + tl.cast(m, tl.int64) * k


@triton.jit
def _part_size(m: int, k: int) -> tl.tensor:
    return tl.cast(m, tl.int64) * k + m + k


@triton.jit
def bias_sums_of(
    sums: tl.tensor, parts: int, neurons: tl.tensor, m: int, k: int, PARTS: tl.constexpr
) -> tl.tensor:
    """Return the data term of ∂c."""
    _, bias_sums = part_of(sums, 0, m, k)
    return ar.sum_parts(bias_sums + neurons, neurons < m, parts, _part_size(m, k), PARTS)


@launch.Kernel
def neuron_backward_kernel(
    sums: tl.tensor,
    partial: tl.tensor,
    shifts: tl.tensor,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    output_bias: tl.tensor,
    saved: tl.tensor,
    grad_norm: tl.tensor,
    w_out: tl.tensor,
    w_means: tl.tensor,
    w_squares: tl.tensor,
    c_out: tl.tensor,
    c_means: tl.tensor,
    c_squares: tl.tensor,
    a_out: tl.tensor,
    a_means: tl.tensor,
    a_squares: tl.tensor,
    bias_out: tl.tensor,
    bias_means: tl.tensor,
    bias_squares: tl.tensor,
    scalars: tl.tensor,
    centre: tl.tensor,
    w_count: tl.tensor,
    c_count: tl.tensor,
    a_count: tl.tensor,
    bias_count: tl.tensor,
    skipped: tl.tensor,
    loss: tl.tensor,
    d: int,
    m: int,
    k: int,
    parts: int,
    ranges: int,
    shift_parts: int,
    output_scale: float,
    W_RULE: tl.constexpr,
    C_RULE: tl.constexpr,
    A_RULE: tl.constexpr,
    BIAS_RULE: tl.constexpr,
    ORDER: tl.constexpr,
    D_ALIGN: tl.constexpr,
    OUTPUTS: tl.constexpr,  # 1 on the mask route
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    neurons, outputs = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS), tl.arange(0, OUTPUTS)
    live, owned = neurons < m, (outputs < k) & (tl.program_id(0) == 0)
    where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & live[None, :]
    taken = rules.is_taken(scalars)
    grad_a = tl.zeros((OUTPUTS, NEURONS), tl.float32)
    grad_c, grad_bias = tl.zeros((NEURONS,), tl.float32), tl.zeros((OUTPUTS,), tl.float32)
    if sums is not None:
        output_sums, bias_sums = part_of(sums, 0, m, k)
        grad_a = ar.sum_parts(output_sums + where, real, parts, _part_size(m, k), PARTS)
        grad_c = output_scale * bias_sums_of(sums, parts, neurons, m, k, 4 * PARTS)
        grad_bias = ar.sum_parts(bias_sums + m + outputs, owned, parts, _part_size(m, k), 4 * PARTS)

    a, c = ar.load(output_weight + where, real), tl.zeros((NEURONS,), tl.float32)
    if hidden_bias is not None:
        c = ar.load(hidden_bias + neurons, live)
    pull, shift = tl.zeros_like(c), tl.zeros_like(c)
    if ORDER != 0:
        p, incoming = tl.load(grad_norm), ar.load(ar.saved_norms(saved) + neurons, live)
        outgoing = norms.size(tl.sum(norms.term(a, ORDER), 0), ORDER)
        pull = norms.pull(output_scale * p, incoming, outgoing, ORDER)
        grad_c += pull * norms.direction(c, ORDER)
        grad_a += norms.pull(p, outgoing, incoming, ORDER)[None, :] * norms.direction(a, ORDER)

    if partial is not None:
        d = ar.multiple_of(d, D_ALIGN)
        factor = tl.full((NEURONS,), 1.0, tl.float32) * output_scale
        if OUTPUTS == 1:
            factor *= tl.sum(a, 0)
        for first in range(0, d, INPUTS):
            inputs = first + tl.arange(0, INPUTS)
            at, inside = ar.offsets(neurons, d, inputs), live[:, None] & (inputs < d)[None, :]
            total = ar.sum_parts(partial + at, inside, ranges, tl.cast(m, tl.int64) * d, PARTS)
            dot, own_shift = epilogue.put_strips(
                total, factor, pull, grad_c, hidden_weight, w_out, w_means, w_squares, scalars,
                taken, centre, neurons, first, d, m, W_RULE, ORDER, INPUTS,
            )  # fmt: skip
            if OUTPUTS == 1:
                grad_a += dot[None, :]
            if centre is not None:
                shift += own_shift
    if shifts is not None:
        shift = ar.sum_parts(shifts + neurons, live, shift_parts, m, 4 * PARTS)

    rules.put(
        c_out, c_means, c_squares, scalars, taken, C_RULE, rules.HIDDEN_BIAS,
        neurons, live, c, grad_c, shift,
    )  # fmt: skip
    rules.put(
        a_out, a_means, a_squares, scalars, taken, A_RULE, rules.OUTPUT_WEIGHT,
        where, real, a, output_scale * grad_a, None,
    )  # fmt: skip
    if output_bias is not None:
        rules.put(
            bias_out, bias_means, bias_squares, scalars, taken, BIAS_RULE, rules.OUTPUT_BIAS,
            outputs, owned, ar.load(output_bias + outputs, owned), grad_bias, None,
        )  # fmt: skip
    if scalars is not None:
        if tl.program_id(0) == 0:
            rules.close_step(scalars, taken, w_count, c_count, a_count, bias_count, skipped, loss)


def empty_sums(call: Backward, parts: int) -> Parts:
    _, _, m, k = call.sizes
    return Parts(call.launches.empty("neuron sums", parts * (k * m + m + k)), parts)


def neuron_backward(call: Backward, sums: Parts, partial: Parts, shifts: Parts) -> None:
    """Add the launch, unless it would have nothing to do."""
    (_, d, m, k), (w, c, a, bias, scalars, centre, step) = call.sizes, call.targets
    is_split = partial.data is not None
    if not (call.targets.needs_sums or is_split or step):
        return
    config = SPLIT_CONFIG if is_split else CONFIG
    closing = (*step.counts, step.skipped, step.loss) if step else (None,) * 6
    call.launches.add(
        neuron_backward_kernel,
        launch.blocks(m, config.rows),
        config,
        *(sums.data, partial.data, shifts.data, *call.layer[1:], call.grad_norm),
        *(*w[1:], *c[1:], *a[1:], *bias[1:], scalars, centre, *closing),
        *(d, m, k, sums.number, partial.number, shifts.number, call.setup.output_scale),
        W_RULE=w.rule,
        C_RULE=c.rule,
        A_RULE=a.rule,
        BIAS_RULE=bias.rule,
        ORDER=call.setup.order,
        D_ALIGN=launch.alignment(d) if is_split else 1,
        OUTPUTS=ar.OUTPUTS.value if call.setup.dense else 1,
        NEURONS=config.rows,
        INPUTS=config.columns,
        PARTS=config.depth,
    )
