"""`make emulate`: pathnet's main job on the simulated GPU, through the code compiled for an H100.

Run it by `python -m tests.simulated_gpu --emulate -m tests.emulator.main_job`.
"""

import copy
import io
from contextlib import redirect_stdout
from unittest import mock

import torch
import torch.nn.functional as F

import pathnet
from pathnet.cli.main import main as command_line
from pathnet.kernels.triton.backend import BACKEND
from pathnet.training.stepping import Stepper
from tests import oracle, simulated_gpu

ARCHITECTURE = 90
BATCH, INPUTS, WIDTH = 100, 784, 10_000  # the paper's
TOLERANCE = 1e-5  # on each loss, relative to eager's


def run_command(arguments):
    """Returns what `fit` was given, and each step's batch, learning rate's scale and loss."""
    given, steps, fit, take_steps = {}, [], pathnet.fit, Stepper.steps

    def noting_arguments(layer, *data, **options):
        given.update(options, layer=copy.deepcopy(layer).cpu())
        return fit(layer, *data, **options, progress=False)

    def noting_steps(stepper, batches, factors):
        losses = take_steps(stepper, batches, factors)
        for rows, factor, loss in zip(batches.rows, factors, losses, strict=False):
            x, target, _ = batches.samples.take(rows)
            steps.append((x.float().cpu(), target.cpu(), factor, loss.item()))
            yield loss

    with (
        mock.patch.object(pathnet, "fit", noting_arguments),
        mock.patch.object(Stepper, "steps", noting_steps),
    ):
        assert command_line(arguments) == 0
    return given, steps


def train(steps, width, checks=False):
    """Eager PyTorch takes the same batches on the CPU, and keeps its own weights throughout."""
    command = f"train --device cuda --drop-only --width {width} --steps {steps} -n 300"
    print(f"pathnet {command}", flush=True)
    with (
        simulated_gpu.emulated(ARCHITECTURE, checks=checks),
        simulated_gpu.counting() as counts,
        redirect_stdout(io.StringIO()),  # the report's time is the emulator's
    ):
        given, taken = run_command(command.split())
    weights = list(given["layer"].parameters())
    optimizer = torch.optim.Adam(weights)
    print(f"{'step':>4}  {'emulated':>10}  {'eager':>10}")
    for step, (x, target, factor, found) in enumerate(taken, 1):
        y, norm = oracle.eager(x, *weights)
        loss = F.mse_loss(y, target)
        optimizer.param_groups[0]["lr"] = factor * given["lr"]
        optimizer.zero_grad()
        (loss + given["penalty"] * norm).backward()
        optimizer.step()
        print(f"{step:4}  {found:10.7f}  {loss.item():10.7f}")
        assert abs(found - loss.item()) <= TOLERANCE * loss.item(), "the losses differ"
    assert (len(taken), counts.captures, counts.replays) == (steps, 1, steps - 1)
    assert "weight_backward_kernel" in counts.captured
    print(f"Steps 2 to {steps} replayed one CUDA graph: {', '.join(counts.captured)}", flush=True)


def every_gradient(precision, width):
    """The paper's shape with fewer neurons: the same compiled code, in fewer programs."""
    route = BACKEND.routes["mask"]
    as_if_wide = route._replace(tilings=lambda request: route.tilings(request._replace(m=WIDTH)))
    with (
        simulated_gpu.emulated(ARCHITECTURE) as launched,
        mock.patch.dict(BACKEND.routes, mask=as_if_wide),
    ):
        oracle.assert_matches_eager_in(precision, BATCH, INPUTS, width, 1, device="cuda")
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    with simulated_gpu.compiling(ARCHITECTURE) as papers, oracle.tf32_allowed(precision == "tf32"):
        shapes = (BATCH, INPUTS), (WIDTH, INPUTS), (WIDTH,), (1, WIDTH), (1,), (BATCH, 1)
        *tensors, grad_y = (torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes)
        oracle.run(oracle.fused, tensors, grad_y)
    assert {kernel.hash for kernel in launched} == {kernel.hash for kernel in papers}
    print(f"{precision}: y, the norm and every gradient match float64", flush=True)


if __name__ == "__main__":
    print(f"A simulated sm_{ARCHITECTURE} executes the kernels' PTX. No GPU takes part.\n")
    train(steps=10, width=256, checks=True)
    print(f"\nForward and backward, with the kernels of n={BATCH}, d={INPUTS}, m={WIDTH:,}")
    for precision in ("float32", "tf32", "bfloat16"):
        every_gradient(precision, width=1040)
