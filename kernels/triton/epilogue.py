"""The end of the hidden weights' backward, on either route: ∂W = scale G + the subgradient.

A product's program finishes its own tile of G. Where the samples are split, programs write partial
sums instead, `reduce` adds them, and `finish_kernel` takes it from there.

In a centred step W follows ∂W − ∂c centreᵀ, and each tile leaves its part of (W − new W) centre for
`neuron_backward` to add to c.
"""

from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, neuron_backward, norms, rules
from pathnet.kernels.triton.call import Backward
from pathnet.kernels.triton.reduce import reduce
from pathnet.kernels.triton.tiles import Tiling

TILES = launch.Tiles(16, 32, 1, 4, 1)


@triton.jit
def _strips(
    total: tl.tensor,
    scale: tl.tensor,
    pull: tl.tensor,
    grad_c: tl.tensor,
    hidden_weight: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    centre: tl.tensor,
    neurons: tl.tensor,
    first_input: tl.tensor,
    d: int,
    m: int,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """By strips of 32 inputs: a whole tile of weights and moments beside G would spill."""
    ROWS: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    if HALF >= 32:
        low, high = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, HALF)), (0, 2, 1)))
        dot, shift = _strips(
            low, scale, pull, grad_c, hidden_weight, out, means, squares, scalars, centre,
            neurons, first_input, d, m, RULE, ORDER,
        )  # fmt: skip
        high_dot, high_shift = _strips(
            high, scale, pull, grad_c, hidden_weight, out, means, squares, scalars, centre,
            neurons, first_input + HALF, d, m, RULE, ORDER,
        )  # fmt: skip
        dot, shift = dot + high_dot, shift + high_shift
    else:
        inputs = first_input + tl.arange(0, 2 * HALF)
        at, mask = ar.offsets(neurons, d, inputs), (neurons < m)[:, None] & (inputs < d)[None, :]
        weights = ar.load(hidden_weight + at, mask)
        gradient = scale[:, None] * total
        if ORDER != 0:
            gradient += pull[:, None] * norms.direction(weights, ORDER)
        origin = tl.zeros((1, 2 * HALF), tl.float32)
        if centre is not None:
            origin = ar.load(centre + inputs, inputs < d)[None, :]
            gradient -= grad_c[:, None] * origin
        fall = rules.put(
            out, means, squares, scalars, RULE, rules.HIDDEN_WEIGHT,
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
    SCALED: tl.constexpr,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Hand a tile's gradient to its rule, and return its W·G. SCALED takes a as the scale.

    `grad_c` is the data term of ∂c, which only a centred step needs.
    """
    live = neurons < m
    scale = tl.full((neurons.shape[0],), 1.0, tl.float32)
    if SCALED:
        scale = ar.load(output_weight + neurons, live)
    pull = scale
    if ORDER != 0:
        if SCALED:
            outgoing = tl.abs(scale)
        else:
            outgoing = norms.outgoing(output_weight, neurons, m, k, ORDER, ar.OUTPUTS)
        pull = norms.pull(
            tl.load(grad_norm), ar.load(ar.saved_norms(saved) + neurons, live), outgoing, ORDER
        )
        if centre is not None:
            grad_c += pull * norms.direction(ar.load(hidden_bias + neurons, live), ORDER)
    dot, shift = _strips(
        total, scale, pull, grad_c, hidden_weight, out, means, squares, scalars, centre,
        neurons, input_block * total.shape[1], d, m, RULE, ORDER,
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


@launch.kernel("m", "parts")
def finish_kernel(
    totals: tl.tensor,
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
    sums: tl.tensor,
    d: int,
    m: int,
    k: int,
    parts: int,
    SCALED: tl.constexpr,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    neuron_block, input_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(d, INPUTS))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)
    mask = (neurons < m)[:, None] & (inputs < d)[None, :]
    grad_c = None
    if centre is not None:
        grad_c = neuron_backward.bias_sums_of(sums, parts, neurons, m, k)
    dot = finish(
        ar.load(totals + ar.offsets(neurons, d, inputs), mask), grad_c,
        hidden_weight, hidden_bias, output_weight, saved, grad_norm,
        out, means, squares, scalars, centre, shifts,
        neurons, input_block, d, m, k, SCALED, RULE, ORDER,
    )  # fmt: skip
    if SCALED:
        part = parts + input_block
        neuron_backward.put_one_output(sums, part, dot, tl.zeros_like(dot), 0.0, neurons, m)


def finish_partial(call: Backward, partial: Tensor, sums: Tensor | None, scaled: bool) -> None:
    """The mask route's are `scaled`, and its `sums` end in empty parts for W·G."""
    (m, d), k = call.weights.hidden_weight.shape, call.grad_y.shape[1]
    totals, input_blocks = partial.new_empty(m, d), launch.blocks(d, TILES.columns)
    reduce(partial, None, totals, None)
    finish_kernel(
        launch.blocks(m, TILES.rows) * input_blocks,
        TILES,
        *(totals, *call.finishing, sums),
        *(d, m, k, 0 if sums is None else len(sums) - scaled * input_blocks),
        SCALED=scaled,
        RULE=call.targets.hidden_weight.rule,
        ORDER=call.order,
        NEURONS=TILES.rows,
        INPUTS=TILES.columns,
    )


def empty_shifts(tiling: Tiling, hidden_weight: Tensor) -> Tensor:
    (m, d), tiles = hidden_weight.shape, TILES if tiling.split_samples else tiling.weight_backward
    return hidden_weight.new_empty(launch.blocks(d, tiles.columns), m)
