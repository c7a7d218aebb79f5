"""`make emulate`: pathnet's main job, through the code that is compiled for an H100."""

from unittest import mock

import torch
import torch.nn.functional as F

import pathnet
from pathnet.kernels.triton.backend import BACKEND
from tests import oracle
from tests.emulator.card import emulated
from tests.kernels import offline

ARCHITECTURE = 90
BATCH, INPUTS, WIDTH = 100, 784, 10_000  # the paper's
TOLERANCE = 1e-5  # on each loss, relative to eager's


def train(steps, width):
    """Each side keeps its own weights from the first step on."""
    torch.manual_seed(0)
    x, labels, *_ = pathnet.data.load("digits")
    layer = pathnet.TwoLayerReLU(x.shape[1], width)
    penalty = pathnet.experiment_penalty(0.1, *x.shape)
    twin = [weight.detach().clone().requires_grad_() for weight in layer.parameters()]
    ours, theirs = pathnet.FusedAdam(layer, penalty=penalty), torch.optim.Adam(twin)
    print(f"FusedAdam with the path norm, on the digits at width {width}")
    print(f"{'step':>4}  {'emulated':>10}  {'eager':>10}")
    with emulated(ARCHITECTURE) as launched:
        for step in range(1, steps + 1):
            rows = torch.randint(len(x), (BATCH,))
            found = ours.train_step(x[rows], labels[rows]).item()
            y, norm = oracle.eager(x[rows], *twin)
            loss = F.mse_loss(y[:, 0], labels[rows])
            theirs.zero_grad()
            (loss + penalty * norm).backward()
            theirs.step()
            print(f"{step:4}  {found:10.7f}  {loss.item():10.7f}", flush=True)
            assert abs(found - loss.item()) <= TOLERANCE * loss.item(), "the losses differ"
    assert [kernel.name for kernel in launched].count("weight_backward_kernel") == steps


def every_gradient(precision, width):
    """The paper's shape with fewer neurons: the same compiled code, in fewer programs."""
    route = BACKEND.routes["mask"]
    as_if_wide = route._replace(tilings=lambda request: route.tilings(request._replace(m=WIDTH)))
    with emulated(ARCHITECTURE) as launched, mock.patch.dict(BACKEND.routes, mask=as_if_wide):
        oracle.assert_matches_eager_in(precision, BATCH, INPUTS, width, 1)
    dtype, tf32 = torch.bfloat16 if precision == "bfloat16" else torch.float32, precision == "tf32"
    with offline.compiling(ARCHITECTURE) as papers:
        offline.launch_all(BATCH, INPUTS, WIDTH, 1, dtype, tf32=tf32, rules=["store"])
    assert {kernel.hash for kernel in launched} == {kernel.hash for kernel in papers}
    print(f"{precision}: y, the norm and every gradient match float64", flush=True)


if __name__ == "__main__":
    print(f"The kernels' PTX for sm_{ARCHITECTURE}, on an emulator. No GPU takes part.\n")
    train(steps=10, width=512)
    print(f"\nForward and backward, with the kernels of n={BATCH}, d={INPUTS}, m={WIDTH:,}")
    for precision in ("float32", "tf32", "bfloat16"):
        every_gradient(precision, width=1040)
