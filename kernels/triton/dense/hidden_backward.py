"""The hidden gradient (g A) ⊙ M, and the data terms of ∂A, ∂c and the output bias's gradient.

A program owns a block of neurons and a range of samples, and leaves one part for
`neuron_backward`. The output scale is left to the later kernels, so that a small one cannot make a
16-bit hidden gradient underflow.
"""

import torch

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, neuron_backward, tiles
from pathnet.kernels.triton.call import Backward, Parts
from pathnet.kernels.triton.launch import Pointer

# Samples by neurons. Both take 64 bytes of a row, since 32 unaligned ones would touch two sectors.
FLOAT32_CONFIG, HALF_CONFIG = launch.Config(32, 16, 1, 4, 3), launch.Config(32, 32, 1, 4, 3)


@launch.Kernel
def hidden_backward_kernel(
    saved: tl.tensor,
    output_weight: tl.tensor,
    grad_y: tl.tensor,
    grad_hidden: tl.tensor,
    sums: tl.tensor,
    n: int,
    m: int,
    k: int,
    iterations: int,
    M_ALIGN: tl.constexpr,
    SAMPLES: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_y.dtype.element_ty
    m = ar.multiple_of(m, M_ALIGN)
    part, block = tl.program_id(0) // tl.cdiv(m, NEURONS), tl.program_id(0) % tl.cdiv(m, NEURONS)
    neurons, outputs = block * NEURONS + tl.arange(0, NEURONS), tl.arange(0, ar.OUTPUTS)
    where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & (neurons < m)[None, :]
    a, activations = tl.load(output_weight + where, real, 0.0), ar.after_norms(saved, m, dtype)

    grad_a = tl.zeros((ar.OUTPUTS, NEURONS), tl.float32)
    grad_c = tl.zeros((SAMPLES, NEURONS), tl.float32)
    totals = tl.zeros((SAMPLES, ar.OUTPUTS), tl.float32)
    for iteration in range(
        part * iterations, tl.minimum((part + 1) * iterations, tl.cdiv(n, SAMPLES))
    ):
        samples = iteration * SAMPLES + tl.arange(0, SAMPLES)
        live = (samples < n)[:, None]
        at, mask = ar.offsets(samples, m, neurons), live & (neurons < m)[None, :]
        hidden = tl.load(activations + at, mask, 0.0)
        g = tl.load(grad_y + ar.offsets(samples, k, outputs), live & (outputs < k)[None, :], 0.0)
        active = ar.is_active(hidden.to(tl.float32))
        gradient = tl.where(active, ar.small_matmul(g, a, dtype), 0.0)
        if sums is not None:
            grad_a += ar.small_matmul(tl.trans(g), hidden, dtype)
            grad_c += gradient
            totals += g.to(tl.float32)
        if grad_hidden is not None:
            ar.store(grad_hidden + at, gradient, mask)
    if sums is not None:
        output_sums, bias_sums = neuron_backward.part_of(sums, part, m, k)
        tl.store(output_sums + where, grad_a, real)
        tl.store(bias_sums + neurons, tl.sum(grad_c, 0), neurons < m)
        tl.store(bias_sums + m + outputs, tl.sum(totals, 0), (outputs < k) & (block == 0))


def hidden_backward(call: Backward, needs_hidden: bool) -> tuple[Pointer | None, Parts]:
    """Add the launch. Return the hidden gradient and the sums, where they are needed."""
    launches, (n, _, m, k) = call.launches, call.sizes
    is_float32 = call.grad_y.dtype == torch.float32
    config = tiles.for_split_rows(FLOAT32_CONFIG, m) if is_float32 else HALF_CONFIG
    programs, all_iterations = launch.blocks(m, config.columns), launch.blocks(n, config.rows)
    iterations = launch.iterations_for_each(all_iterations, programs, launches.gpu)
    parts = launch.blocks(all_iterations, iterations)
    grad_hidden = launches.empty("grad_hidden", n * m, call.grad_y.dtype) if needs_hidden else None
    sums = neuron_backward.empty_sums(call, parts) if call.targets.needs_sums else Parts()
    launches.add(
        hidden_backward_kernel,
        programs * parts,
        config,
        *(call.layer.saved, call.layer.output_weight, call.grad_y, grad_hidden, sums.data),
        *(n, m, k, iterations),
        M_ALIGN=launch.alignment(m),
        SAMPLES=config.rows,
        NEURONS=config.columns,
    )
    return grad_hidden, sums
