"""The calls that `tune` times, made as a user makes them, on copies of a layer and a batch."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from pathnet import functional
from pathnet.dispatch import checks, planning
from pathnet.kernels import internals, oracle
from pathnet.kernels.contract import Request, RuleName
from pathnet.layer import TwoLayerReLU
from pathnet.optim.adam import FusedAdam

Mode = Literal["inference", "training", "penalised", "step"]
MODES: tuple[Mode, ...] = ("inference", "training", "penalised", "step")

CPU_WORK = 1e10
"""On a CPU, a batch is cut to about this many multiply-adds, past which its time is linear."""


class Problem:
    """Copies of a layer and a batch, on which two right results must agree."""

    def __init__(self, layer: TwoLayerReLU, x: Tensor) -> None:
        self.original, self.norm, self.weights = x, layer.norm, layer.weights.map(_copy)
        self.power = checks.power_of(layer.power)
        rows, (k, m) = functional.as_rows(x.detach()), layer.output_weight.shape
        if x.is_cpu:
            rows = rows[: max(256, int(CPU_WORK / (m * (rows.shape[1] + k))))]
        self.x = _copy(rows)
        if not all(t is None or t.isfinite().all() for t in (self.x, *self.weights)):
            raise ValueError("tune needs finite inputs and weights")
        self.trainable = [w is not None and w.requires_grad for w in layer.weights]
        if not any(self.trainable) and not x.requires_grad:
            self.trainable = [w is not None for w in layer.weights]
        tf32 = x.is_cuda and self.x.dtype == torch.float32 and internals.allows_tf32()
        self.precision = torch.float16 if tf32 else self.x.dtype
        with internals.no_autocast():
            oracle.clear_of_kink_(self.x, self.weights, self.precision)
        generator = torch.Generator(x.device).manual_seed(0)
        self.grad_y = self.x.new_empty(len(rows), k).normal_(0.5, generator=generator)

    def activate_half(self) -> None:
        """Negate every other neuron's input, which makes about half of all pairs active."""
        for weight in self.weights[:2]:
            if weight is not None:
                weight[::2].neg_()

    def request(self, mode: Mode) -> Request:
        wanted = [self.original.requires_grad and mode != "step", *self.trainable]
        order = checks.order_of(self.norm) if mode in ("penalised", "step") else 0
        wanted = [False] * 5 if mode == "inference" else wanted
        rule: RuleName = "adam" if mode == "step" else "store"
        return planning.request_for(self.original, self.weights, order, wanted, rule, self.power)

    def work(self, mode: Mode, exact: bool = False) -> Callable[[], Sequence[Tensor]]:
        """One call as a user makes it. It returns all that it computes."""
        x, grad_y, weights = self.x, self.grad_y, self.weights
        if exact:
            x, grad_y, weights = x.double(), grad_y.double(), weights.map(Tensor.double)
        order, wanted = (request := self.request(mode)).order, request.wanted
        layer = TwoLayerReLU.from_weights(
            *weights.map(_copy if mode == "step" else Tensor.detach),
            norm=self.norm,
            power=self.power,
        )
        x = x.detach()
        pairs = zip((x, *layer.weights), wanted, strict=True)
        leaves = [t.requires_grad_(want) for t, want in pairs if t is not None]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if mode == "step":
            # With so small a rate the weights stay, and the first moments are the gradients.
            optimizer = FusedAdam(layer, lr=1e-20, penalty=0.01)
            optimizer._warns_of_ranks = False
            return lambda: [
                optimizer.train_step(x, grad_y),
                *(state["exp_avg"] for state in optimizer.state.values()),
            ]
        grad_norm = weights.hidden_weight.new_full(
            (), 0.01, dtype=torch.promote_types(x.dtype, torch.float32)
        )

        @torch.set_grad_enabled(mode != "inference")
        def call() -> Sequence[Tensor]:
            outputs = layer(x, True) if order else (layer(x),)
            pairs = zip(outputs, (grad_y, grad_norm), strict=False)
            roots = {y: seed for y, seed in pairs if y.requires_grad}
            if not roots:
                return outputs
            return *outputs, *torch.autograd.grad(list(roots), leaves, list(roots.values()))

        return call


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
