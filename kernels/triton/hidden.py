"""What both routes' forwards share: a tile of relu(W xᵀ + c), and its neurons' part of the norm.

A program owns a block of neurons and a block of samples, and writes its part of y. The
activations stay in registers. The programs of the first samples add their neurons' masses.
"""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, norms, operand, preactivations
from pathnet.kernels.triton.call import Layer, Parts, Setup, Sizes
from pathnet.kernels.triton.launch import Launches, Pointer


@triton.jit
def activations(
    x: tl.tensor,
    hidden_weight: tl.tensor,
    weight_parts: tl.tensor,
    hidden_bias: tl.tensor,
    neurons: tl.tensor,
    samples: tl.tensor,
    n: int,
    d: int,
    m: int,
    PRECISION: tl.constexpr,
    STACKED: tl.constexpr,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile, and with NORM_IN_LOOP the sums of its neurons' terms of the norm.

    The last neuron and the last sample fill the tile's spare rows and columns.
    """
    tl.assume(d > 0)  # or the compiler prepares z twice, once for a loop of no iterations
    x_stride, x_columns = operand.row_layout(d, PRECISION)
    neurons, samples = ar.clamped(neurons, m).to(tl.int64), ar.clamped(samples, n).to(tl.int64)
    left, right = hidden_weight + neurons[:, None] * d, x + samples[None, :] * x_stride
    bias = tl.zeros(neurons.shape, tl.float32)
    if hidden_bias is not None:
        bias = tl.load(hidden_bias + neurons).to(tl.float32)
    z = tl.broadcast_to(bias[:, None], (neurons.shape[0], samples.shape[0]))
    IN_LOOP: tl.constexpr = ORDER if NORM_IN_LOOP else 0
    if weight_parts is not None:
        left = weight_parts + neurons[:, None] * x_stride
        z, sums = preactivations.overlapped(z, left, right, x_columns, DEPTH), tl.zeros_like(bias)
    elif STACKED:
        z, sums = preactivations.stacked(z, left, right, d, x_columns, IN_LOOP, DEPTH)
    else:
        z, sums = preactivations.plain(z, left, right, d, x_columns, PRECISION, IN_LOOP, DEPTH)
    return ar.relu(z), sums


@triton.jit
def put_masses(
    to: tl.tensor,
    saved: tl.tensor,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    sums: tl.tensor,
    outgoing: tl.tensor,
    neurons: tl.tensor,
    d: int,
    m: int,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    if not NORM_IN_LOOP:  # W comes from L2 again, which spares the other programs' loops
        sums = norms.row_sums(hidden_weight, neurons, d, m, ORDER, DEPTH)
    if hidden_bias is not None:
        sums += norms.term(ar.load(hidden_bias + neurons, neurons < m), ORDER)
    incoming = norms.size(sums, ORDER)
    if saved is not None:
        tl.store(ar.saved_norms(saved) + neurons, incoming, neurons < m)
    tl.store(to, tl.sum(tl.where(neurons < m, incoming * outgoing, 0.0)))


def forward(
    kernel: launch.Kernel,
    launches: Launches,
    setup: Setup,
    sizes: Sizes,
    layer: Layer,
    **own_constants: int,
) -> tuple[Parts, Pointer]:
    """Add a route's forward. Return the parts of y and of the norm, unscaled, and x's operand."""
    (n, d, m, k), tiling, config = sizes, setup.tiling, setup.tiling.forward
    x, weight_parts = operand.for_input_sums(launches, layer.x, n, d, tiling.precision), None
    if tiling.loop == "overlapped":
        weight_parts = operand.for_input_sums(launches, layer.hidden_weight, m, d, "split")
    neuron_blocks, part_size = launch.blocks(m, config.rows), n * k + 1 if setup.order else n * k
    partial = launches.empty("partial outputs", neuron_blocks * part_size)
    launches.add(
        kernel,
        neuron_blocks * launch.blocks(n, config.columns),
        config,
        *(x, layer.hidden_weight, weight_parts, layer.hidden_bias, layer.output_weight),
        *(partial, layer.saved, n, d, m, k),
        PRECISION=tiling.precision,
        STACKED=tiling.loop == "stacked",
        ORDER=setup.order,
        NORM_IN_LOOP=setup.order != 0 and tiling.norm_in_loop,
        D_ALIGN=launch.alignment(d),
        **own_constants,
        NEURONS=config.rows,
        SAMPLES=config.columns,
        DEPTH=config.depth,
    )
    return Parts(partial, neuron_blocks), x
