"""A sparse autoencoder of handwritten digits, with pathnet and then in plain PyTorch.

It starts with half of its pairs active, and speeds up by itself as the penalty makes it sparse.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import pathnet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", choices=["mnist", "digits"], default="mnist")
parser.add_argument("--data-dir", type=Path, help="MNIST's folder (default: download)")
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--steps", type=int, default=150)
options = parser.parse_args()

BATCH, PENALTY = 512, 1.0
x, _, x_test, _ = pathnet.data.load(options.data, options.data_dir)
x, x_test = x - x.mean(0), x_test - x.mean(0)
torch.manual_seed(0)
start = pathnet.TwoLayerReLU(
    x.shape[1], options.width, x.shape[1], output_bias=True, init_scale=0.1
)


def plain(layer: pathnet.TwoLayerReLU, batch: Tensor) -> tuple[Tensor, Tensor]:
    hidden = F.linear(batch, layer.hidden_weight, layer.hidden_bias).relu()
    return F.linear(hidden, layer.output_weight, layer.output_bias), hidden.sum(0)


def train(name: str, call: Callable[[pathnet.TwoLayerReLU, Tensor], tuple[Tensor, Tensor]]) -> None:
    torch.manual_seed(1)
    layer = copy.deepcopy(start)
    optimizer, began = torch.optim.Adam(layer.parameters(), 2e-3, fused=True), time.perf_counter()
    for rows in torch.randint(len(x), (options.steps, BATCH)):
        y, activity = call(layer, x[rows])
        # Weighted by the decoder's lengths, the penalty cannot be dodged by rescaling a neuron.
        sparsity = activity @ layer.output_weight.square().sum(0).sqrt()
        optimizer.zero_grad()
        (((y - x[rows]).square().sum() + PENALTY * sparsity) / BATCH).backward()
        optimizer.step()
    seconds = time.perf_counter() - began

    with torch.no_grad():
        y, activity = call(layer, x_test)
        active = (F.linear(x_test, layer.hidden_weight, layer.hidden_bias) > 0).float().mean()
    explained = 1 - (y - x_test).square().sum() / x_test.square().sum()
    print(
        f"{name:>7}: {seconds:5.1f} s, {explained:.1%} of the test variance, "
        f"{active:.1%} of pairs active, {int((activity == 0).sum())} dead neurons"
    )


train("pathnet", pathnet.TwoLayerReLU.with_activity)
train("eager", plain)
