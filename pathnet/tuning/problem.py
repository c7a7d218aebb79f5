"""The calls that `tune` times, made as a user makes them, on copies of a layer and a batch."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from pathnet import functional
from pathnet.dispatch import checks, planning
from pathnet.kernels import internals, oracle
from pathnet.kernels.contract import Request, RuleName, Weights, norm_dtype
from pathnet.kernels.planning import defaults
from pathnet.kernels.planning.overrides import use_route
from pathnet.layer import TwoLayerReLU
from pathnet.optim.adam import FusedAdam

Mode = Literal["inference", "training", "penalised", "step"]
MODES: tuple[Mode, ...] = ("inference", "training", "penalised", "step")

Call = Callable[[], Sequence[Tensor]]

CPU_WORK = 1e10
"""On a CPU, a batch is cut to about this many multiply-adds, past which its time is linear."""


class Problem:
    """Copies of a layer and a batch, on which two right results must agree."""

    def __init__(self, layer: TwoLayerReLU, x: Tensor) -> None:
        self.original, self.norm, self.weights = x, layer.norm, layer.weights.map(_copy)
        self.power = checks.power_of(layer.power)
        self.output_scale = checks.output_scale_of(layer.output_scale)
        rows, (k, m) = functional.as_rows(x.detach()), layer.output_weight.shape
        if x.is_cpu:
            rows = rows[: max(256, int(CPU_WORK / (m * (rows.shape[1] + k))))]
        self.x = _copy(rows)
        for name, tensor in zip(("x", *Weights._fields), (self.x, *self.weights), strict=True):
            if tensor is not None and not tensor.isfinite().all():
                raise ValueError(f"{name} holds inf or NaN; tune needs finite inputs and weights")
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
        needs_grad = [self.original.requires_grad and mode != "step", *self.trainable]
        if mode == "inference":
            needs_grad = [False] * 5
        order = checks.order_of(self.norm) if mode in ("penalised", "step") else 0
        rule: RuleName = "adam" if mode == "step" else "store"
        options = order, needs_grad, rule, self.power, self.output_scale
        request = planning.request_for(self.original, self.weights, *options)
        return request._replace(density=defaults.density(self.x)) if self.x.is_cpu else request

    def checker(self, mode: Mode) -> Callable[[Sequence[Tensor]], bool]:
        """Return a test of whether a call's results are about as accurate as plain PyTorch's."""
        wide = self.x.double(), self.grad_y.double(), self.weights.map(Tensor.double)
        with use_route("formula"):
            exact = self._call(mode, *wide, graph=False)()
            eager = self._call(mode, self.x, self.grad_y, self.weights, graph=False)()
        return lambda results: oracle.agrees(results, eager, exact, self.precision)

    def work(self, mode: Mode) -> Call:
        """Return one call as a user makes it, which returns all that it computes.

        On a GPU, `fit` replays its steps as a CUDA graph. So a step is captured here, under the
        route that is now forced, and each call replays it.
        """
        call = self._call(mode, self.x, self.grad_y, self.weights, graph=self.x.is_cuda)
        if mode == "step" and self.x.is_cuda:
            call()  # the first step runs plainly, and the second is captured
            call()
        return call

    def _call(self, mode: Mode, x: Tensor, grad_y: Tensor, weights: Weights, graph: bool) -> Call:
        request, x = self.request(mode), x.detach()
        layer = TwoLayerReLU.from_weights(
            *weights.map(_copy if mode == "step" else Tensor.detach),
            norm=self.norm,
            power=self.power,
            output_scale=self.output_scale,
        )
        pairs = zip((x, *layer.weights), request.needs_grad, strict=True)
        leaves = [t.requires_grad_(needs_grad) for t, needs_grad in pairs if t is not None]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if mode == "step":
            # At this rate the weights stay, and the first moments are the gradients.
            optimizer = FusedAdam(layer, lr=0.0, penalty=0.01, betas=(0.0, 0.999), graph=graph)
            optimizer._warns_of_ranks = False
            return lambda: [
                optimizer.train_step(x, grad_y),
                *(state["exp_avg"] for state in optimizer.state.values()),
            ]
        if mode == "inference":
            return lambda: [layer(x)]  # nothing needs a gradient
        grad_norm = weights.hidden_weight.new_full((), 0.01, dtype=norm_dtype(x.dtype))

        @torch.enable_grad()
        def call() -> Sequence[Tensor]:
            outputs = layer(x, True) if request.order else (layer(x),)
            roots = [output for output in outputs if output.requires_grad]
            return *outputs, *torch.autograd.grad(roots, leaves, (grad_y, grad_norm)[: len(roots)])

        return call


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
