"""What the launches of one pass share."""

from typing import NamedTuple

from pathnet.kernels.triton import launch, rules
from pathnet.kernels.triton.launch import Launches, Pointer
from pathnet.kernels.triton.tiles import Tiling


class Setup(NamedTuple):
    """What a route fixes for all of its calls."""

    dense: bool  # or else it is the mask route
    tiling: Tiling
    order: int
    output_scale: float


class Sizes(NamedTuple):
    n: int
    d: int
    m: int
    k: int


class Layer(NamedTuple):
    """The arrays that every pass takes."""

    x: Pointer
    hidden_weight: Pointer
    hidden_bias: Pointer | None
    output_weight: Pointer
    output_bias: Pointer | None
    saved: Pointer | None


class Parts(NamedTuple):
    """Partial results, which a later kernel adds in a fixed order."""

    data: Pointer | None = None
    number: int = 0


class Backward(NamedTuple):
    launches: Launches
    setup: Setup
    sizes: Sizes
    layer: Layer
    grad_y: Pointer
    grad_norm: Pointer | None
    targets: rules.Targets


class WeightGrid(NamedTuple):
    """The programs of the hidden weights' backward, and what they leave for `neuron_backward`."""

    programs: int
    input_blocks: int
    range_words: int  # the words of 32 samples in each range
    ranges: int
    partial: Parts  # each range's (m, d) matmul, if the samples are split
    shifts: Parts  # otherwise, what a centred step adds to c for each block of inputs


def weight_grid(call: Backward, has_matmul: bool) -> WeightGrid:
    launches, (n, d, m, _), tiling = call.launches, call.sizes, call.setup.tiling
    config, words = tiling.weight_backward, launch.blocks(n, 32)
    input_blocks = launch.blocks(d, config.columns)
    programs = launch.blocks(m, config.rows) * input_blocks
    range_words, ranges, partial, shifts = words, 1, Parts(), Parts()
    if tiling.split_samples:
        range_words = launch.iterations_for_each(words, programs, launches.gpu)
        ranges = launch.blocks(words, range_words)
        if has_matmul:
            partial = Parts(launches.empty("partial grad_W", ranges * m * d), ranges)
    elif call.targets.centre is not None:
        shifts = Parts(launches.empty("shifts", input_blocks * m), input_blocks)
    return WeightGrid(programs * ranges, input_blocks, range_words, ranges, partial, shifts)
