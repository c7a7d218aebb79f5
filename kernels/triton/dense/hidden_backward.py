"""The hidden gradient (g A) ⊙ M, and the data terms of ∂A, ∂c and the output bias's gradient.

A program owns a block of neurons and a range of samples, and leaves one part for
`neuron_backward`.
"""

from torch import Tensor

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, neuron_backward
from pathnet.kernels.triton.call import Backward

TILES = launch.Tiles(32, 16, 1, 4, 3)  # samples by neurons


@launch.kernel("n", "steps")
def hidden_backward_kernel(
    saved: tl.tensor,
    output_weight: tl.tensor,
    grad_y: tl.tensor,
    grad_hidden: tl.tensor,
    sums: tl.tensor,
    n: int,
    m: int,
    k: int,
    steps: int,
    SAMPLES: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_y.dtype.element_ty
    part, block = tl.program_id(0) // tl.cdiv(m, NEURONS), tl.program_id(0) % tl.cdiv(m, NEURONS)
    neurons, outputs = block * NEURONS + tl.arange(0, NEURONS), tl.arange(0, ar.OUTPUTS)
    where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & (neurons < m)[None, :]
    a, activations = tl.load(output_weight + where, real, 0.0), ar.after_norms(saved, m, dtype)

    grad_a = tl.zeros((ar.OUTPUTS, NEURONS), tl.float32)
    grad_c = tl.zeros((SAMPLES, NEURONS), tl.float32)
    totals = tl.zeros((SAMPLES, ar.OUTPUTS), tl.float32)
    for step in range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(n, SAMPLES))):
        samples = step * SAMPLES + tl.arange(0, SAMPLES)
        live = (samples < n)[:, None]
        at, mask = ar.offsets(samples, m, neurons), live & (neurons < m)[None, :]
        hidden = tl.load(activations + at, mask, 0.0)
        g = tl.load(grad_y + ar.offsets(samples, k, outputs), live & (outputs < k)[None, :], 0.0)
        active = ar.is_active(hidden.to(tl.float32))
        gradient = tl.where(active, ar.small_product(g, a, dtype), 0.0)
        if sums is not None:
            grad_a += ar.small_product(tl.trans(g), hidden, dtype)
            grad_c += gradient
            totals += g.to(tl.float32)
        if grad_hidden is not None:
            ar.store(grad_hidden + at, gradient, mask)
    if sums is not None:
        output_sums, bias_sums = neuron_backward.part_of(sums, part, m, k)
        tl.store(output_sums + where, grad_a, real)
        tl.store(bias_sums + neurons, tl.sum(grad_c, 0), neurons < m)
        tl.store(bias_sums + m + outputs, tl.sum(totals, 0), (outputs < k) & (block == 0))


def hidden_backward(call: Backward, wants_hidden: bool) -> tuple[Tensor | None, Tensor | None]:
    """The hidden gradient and the sums, where they are wanted."""
    n, (k, m) = call.x.shape[0], call.weights.output_weight.shape
    programs, all_steps = launch.blocks(m, TILES.columns), launch.blocks(n, TILES.rows)
    steps = launch.steps_for_each(all_steps, programs, call.x.device)
    parts = launch.blocks(all_steps, steps)
    grad_hidden = call.grad_y.new_empty(n, m) if wants_hidden else None
    wants_sums = neuron_backward.is_wanted(call.targets)
    sums = neuron_backward.empty_sums(call, parts) if wants_sums else None
    hidden_backward_kernel(
        programs * parts,
        TILES,
        *(call.saved, call.weights.output_weight, call.grad_y, grad_hidden, sums, n, m, k, steps),
        SAMPLES=TILES.rows,
        NEURONS=TILES.columns,
    )
    return grad_hidden, sums
