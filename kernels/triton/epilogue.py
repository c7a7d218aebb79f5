"""The end of the hidden weights' backward, on either route: ∂W = s (factor G + the subgradient).

G is the matmul's result, and s the output scale. The factor is a on the mask route, and 1 on the
dense one. A matmul's program finishes its own tile of G. Where the samples are split, the programs
write partial sums instead, and `neuron_backward` adds and finishes them.

In a centred step W follows ∂W − ∂c centreᵀ, and each tile leaves its part of (W − new W) centre for
`neuron_backward` to add to c.
"""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import norms, rules
from pathnet.kernels.triton.call import Backward, WeightGrid
from pathnet.kernels.triton.launch import Pointer

STRIP = tl.constexpr(32)
"""The inputs that a matmul's program finishes at a time. With more, the moments would spill."""


@triton.jit
def put_strips(
    total: tl.tensor,
    factor: tl.tensor,
    pull: tl.tensor,
    grad_c: tl.tensor,
    hidden_weight: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    taken: tl.tensor,
    centre: tl.tensor,
    neurons: tl.tensor,
    first_input: tl.tensor,
    d: int,
    m: int,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Hand a tile's gradient to its rule, WIDTH inputs at a time. Return W·G and c's shift.

    `factor`, `pull` and `grad_c` have one value for each neuron, and include the output scale.
    """
    ROWS: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    if HALF >= WIDTH:
        low, high = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, HALF)), (0, 2, 1)))
        dot, shift = put_strips(
            low, factor, pull, grad_c, hidden_weight, out, means, squares, scalars, taken, centre,
            neurons, first_input, d, m, RULE, ORDER, WIDTH,
        )  # fmt: skip
        high_dot, high_shift = put_strips(
            high, factor, pull, grad_c, hidden_weight, out, means, squares, scalars, taken, centre,
            neurons, first_input + HALF, d, m, RULE, ORDER, WIDTH,
        )  # fmt: skip
        dot, shift = dot + high_dot, shift + high_shift
    else:
        inputs = first_input + tl.arange(0, 2 * HALF)
        at, mask = ar.offsets(neurons, d, inputs), (neurons < m)[:, None] & (inputs < d)[None, :]
        weights = ar.load(hidden_weight + at, mask)
        gradient = factor[:, None] * total
        if ORDER != 0:
            gradient += pull[:, None] * norms.direction(weights, ORDER)
        origin = tl.zeros((1, 2 * HALF), tl.float32)
        if centre is not None:
            origin = ar.load(centre + inputs, inputs < d)[None, :]
            gradient -= grad_c[:, None] * origin
        fall = rules.put(
            out, means, squares, scalars, taken, RULE, rules.HIDDEN_WEIGHT,
            at, mask, weights, gradient, None,
        )  # fmt: skip
        dot = tl.sum(tl.where(mask, weights * total, 0.0), 1)
        shift = tl.sum(ar.summand(fall, origin), 1)
    return dot, shift


@triton.jit
def finish(
    total: tl.tensor,
    grad_c: tl.tensor,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    saved: tl.tensor,
    grad_norm: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    centre: tl.tensor,
    shifts: tl.tensor,
    neurons: tl.tensor,
    input_block: tl.tensor,
    d: int,
    m: int,
    k: int,
    output_scale: float,
    DENSE: tl.constexpr,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Finish a matmul's tile of G, and return its W·G.

    `grad_c` is the data term of ∂c, without the output scale. Only a centred step needs it.
    """
    live = neurons < m
    if DENSE:
        factor = tl.full((neurons.shape[0],), 1.0, tl.float32)
    else:
        factor = ar.load(output_weight + neurons, live)
    pull = tl.zeros_like(factor)
    if ORDER != 0:
        if DENSE:
            outgoing = norms.outgoing(output_weight, neurons, m, k, ORDER, ar.OUTPUTS)
        else:
            outgoing = tl.abs(factor)
        incoming = ar.load(ar.saved_norms(saved) + neurons, live)
        pull = norms.pull(output_scale * tl.load(grad_norm), incoming, outgoing, ORDER)
    if centre is not None:
        grad_c *= output_scale
        grad_c += pull * norms.direction(ar.load(hidden_bias + neurons, live), ORDER)
    dot, shift = put_strips(
        total, output_scale * factor, pull, grad_c, hidden_weight, out, means, squares, scalars,
        rules.is_taken(scalars), centre, neurons, input_block * total.shape[1], d, m,
        RULE, ORDER, STRIP,
    )  # fmt: skip
    if centre is not None:
        tl.store(shifts + input_block.to(tl.int64) * m + neurons, shift, live)
    return dot


@triton.jit
def put_partial(
    partial: tl.tensor,
    part: tl.tensor,
    total: tl.tensor,
    neurons: tl.tensor,
    inputs: tl.tensor,
    d: int,
    m: int,
) -> None:
    to = partial + part.to(tl.int64) * m * d + ar.offsets(neurons, d, inputs)
    tl.store(to, total, (neurons < m)[:, None] & (inputs < d)[None, :])


def pointers(call: Backward, grid: WeightGrid) -> tuple[Pointer | None, ...]:
    """Return the arrays that `finish` takes, and then the one that `put_partial` takes."""
    layer, targets = call.layer, call.targets
    return (
        *(layer.hidden_weight, layer.hidden_bias, layer.output_weight, layer.saved, call.grad_norm),
        *(*targets.hidden_weight[1:], targets.scalars, targets.centre),
        *(grid.shifts.data, grid.partial.data),
    )
