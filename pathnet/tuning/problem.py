"""The calls that `tune` and `pathnet check` compare with float64, made as a user makes them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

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

GRAD_NORM = 0.125
"""The gradient of the path norm. It is large enough for a wrong subgradient to show."""

CPU_WORK = 1e10
"""On a CPU, a batch is cut to about this many multiply-adds, past which its time is linear."""


class Problem:
    """Copies of a layer and a batch, with a gradient of the output, on which right results agree.

    Both are kept clear of ReLU's kink, where two right gradients could differ.
    """

    def __init__(self, layer: TwoLayerReLU, x: Tensor) -> None:
        self.original, self.norm, self.weights = x, layer.norm, layer.weights.map(_copy)
        self.power = checks.power_of(layer.power)
        self.output_scale = checks.output_scale_of(layer.applied_scale)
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

    def to(self, *place: Any) -> "Problem":
        """Return the same numbers on another device or in another dtype, as `Tensor.to` does."""
        moved = copy.copy(self)
        moved.x, moved.grad_y = self.x.to(*place), self.grad_y.to(*place)
        moved.weights = self.weights.map(lambda weight: weight.to(*place))
        return moved

    def layer(self, copied: bool = True) -> TwoLayerReLU:
        """Return a layer on these weights, or on copies that a step may change."""
        return TwoLayerReLU.from_weights(
            *self.weights.map(_copy if copied else Tensor.detach),
            norm=self.norm,
            power=self.power,
            output_scale=self.output_scale,
        )

    def activate_half(self) -> None:
        """Negate every other neuron's input, which makes about half of all pairs active."""
        for weight in self.weights[:2]:
            if weight is not None:
                weight[::2].neg_()

    def request(self, mode: Mode) -> Request:
        """Return what the planner is asked in this mode, for the user's whole batch."""
        order = checks.order_of(self.norm) if mode in ("penalised", "step") else 0
        rule: RuleName = "adam" if mode == "step" else "store"
        options = order, self._needs_grad(mode), rule, self.power, self.output_scale
        request = planning.request_for(self.original, self.weights, *options)
        return request._replace(density=defaults.density(self.x)) if self.x.is_cpu else request

    def checker(self, mode: Mode) -> Callable[[Sequence[Tensor]], bool]:
        """Return a test of whether a call's results are about as accurate as plain PyTorch's."""
        with use_route("formula"):
            exact, eager = self.to(torch.float64).call(mode)(), self.call(mode)()
        return lambda results: oracle.agrees(results, eager, exact, self.precision)

    def work(self, mode: Mode) -> Call:
        """Return the call to time.

        On a GPU, `fit` replays its steps as a CUDA graph. So a step is captured here, under the
        route that is now forced, and each call replays it.
        """
        call = self.call(mode, graph=self.x.is_cuda)
        if mode == "step" and self.x.is_cuda:
            call()  # the first step runs plainly, and the second is captured
            call()
        return call

    def call(self, mode: Mode, **adam: Any) -> Call:
        """Return one call as a user makes it, which returns all that it computes.

        `adam` has options of a step's `FusedAdam`. By default its learning rate and first beta are
        0, so that every call gives the same results, and the first moments are the gradients.
        """
        x, grad_y, layer = self.x.detach(), self.grad_y, self.layer(copied=mode == "step")
        pairs = zip((x, *layer.weights), self._needs_grad(mode), strict=True)
        leaves = [t.requires_grad_(needs_grad) for t, needs_grad in pairs if t is not None]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if mode == "step":
            adam = {"lr": 0.0, "penalty": 0.01, "betas": (0.0, 0.999), **adam}
            optimizer = FusedAdam(layer, **adam)
            optimizer._warns_of_ranks = False
            return lambda: [
                optimizer.train_step(x, grad_y),
                *leaves,
                *(state["exp_avg"] for state in optimizer.state.values()),
            ]
        if mode == "inference":
            return lambda: [layer(x)]  # nothing needs a gradient
        grad_norm = x.new_full((), GRAD_NORM, dtype=norm_dtype(x.dtype))

        @torch.enable_grad()
        def call() -> Sequence[Tensor]:
            outputs = layer(x, True) if mode == "penalised" else (layer(x),)
            roots = [output for output in outputs if output.requires_grad]
            return *outputs, *torch.autograd.grad(roots, leaves, (grad_y, grad_norm)[: len(roots)])

        return call

    def _needs_grad(self, mode: Mode) -> list[bool]:
        if mode == "inference":
            return [False] * 5
        return [self.original.requires_grad and mode != "step", *self.trainable]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
