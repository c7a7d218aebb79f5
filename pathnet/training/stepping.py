"""Taking a run's steps, on the layer as it is between two changes of its neurons."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pathnet.dispatch import checks, planning
from pathnet.kernels import backends, stored_step
from pathnet.kernels.contract import Stretch
from pathnet.kernels.cpu.backend import CpuRoute
from pathnet.kernels.planning import defaults, plan, tuned
from pathnet.kernels.planning.overrides import forced
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.adam import FusedAdam
from pathnet.optim.fused import FusedOptimizer
from pathnet.optim.losses import LossFunction
from pathnet.optim.proximal import ProximalSGD
from pathnet.optim.sgd import FusedSGD
from pathnet.sharding.ranks import Ranks
from pathnet.training.centring import CentredAdam
from pathnet.training.data.batches import Batches, Samples
from pathnet.training.settings import Settings
from pathnet.training.width.neurons import Neurons

NATIVE_SECONDS = 0.25
"""The longest that one native call should keep Ctrl-C waiting."""

LEAST_CAPACITY = 256


def capacity(width: int, most: int, like: Tensor) -> int:
    """On a GPU the layer has room for a power of two, so that few widths need a new CUDA graph.

    The spare neurons are all zeros, and so get no gradient.
    """
    if not graph.has_graphs(like):
        return width
    return max(width, min(most, max(LEAST_CAPACITY, 1 << (width - 1).bit_length())))


class Stepper:
    def __init__(
        self,
        settings: Settings,
        loss: LossFunction,
        trainable: Sequence[bool],
        centre: Tensor | None,
        density: float,
        ranks: Ranks | None,
        checks_batch: bool,
    ) -> None:
        self._ranks, self._checks_batch = ranks, checks_batch
        self._settings, self._loss, self._trainable = settings, loss, trainable
        self._centre, self._density = centre, density
        self._optimizer: FusedOptimizer | ProximalSGD | None = None
        self._skipped, self._pace = 0, 0.0  # the pace is in seconds for each neuron and step

    @property
    def skipped_steps(self) -> int:
        return self._skipped + getattr(self._optimizer, "skipped_steps", 0)

    def neurons(self) -> Neurons:
        """They share the layer's memory."""
        assert self._optimizer is not None
        return Neurons.of(self._optimizer.layer, self._optimizer).first(self.width)

    def adopt(self, neurons: Neurons) -> None:
        self.width = neurons.width
        room = capacity(self.width, self._settings.width, neurons.weights.hidden_weight)
        neurons, optimizer = neurons.padded(room), self._optimizer
        if optimizer is not None and optimizer.layer.width == room:
            own = Neurons.of(optimizer.layer, optimizer).tensors
            if own.keys() == neurons.tensors.keys():
                for name, tensor in neurons.tensors.items():
                    own[name].copy_(tensor)
                return
        self._skipped = self.skipped_steps
        layer = TwoLayerReLU.from_weights(*neurons.weights, norm=self._settings.norm)
        for parameter, trainable in zip(layer.weights, self._trainable, strict=True):
            if parameter is not None:
                parameter.requires_grad_(trainable)
        self._optimizer = self._make_optimizer(layer)
        for name, parameter in layer.named_parameters():
            self._optimizer.state[parameter] = neurons.state(name)
        if isinstance(self._optimizer, FusedOptimizer):
            self._optimizer._next_step()  # which creates the state
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def _make_optimizer(self, layer: TwoLayerReLU) -> FusedOptimizer | ProximalSGD:
        s = self._settings
        if isinstance(s.lr, Mapping) and self._ranks is not None and self._ranks.rank:
            s = dataclasses.replace(s, lr={n: v for n, v in s.lr.items() if n != "output_bias"})
        if s.method == "proximal":
            assert not isinstance(s.lr, Mapping)
            return ProximalSGD(layer, s.lr, s.penalty)
        replays = losses.native_form(self._loss) is not None and self._ranks is None
        optimizer: FusedOptimizer
        if s.method == "sgd":
            own = s.momentum, s.weight_decay
            optimizer = FusedSGD(layer, s.lr, s.penalty, *own, allowance=s.allowance, graph=replays)
        else:
            kind = FusedAdam if self._centre is None else CentredAdam
            optimizer = kind(
                layer,
                s.lr,
                s.penalty,
                allowance=s.allowance,
                weight_decay=s.weight_decay,
                graph=replays,
            )
        if isinstance(optimizer, CentredAdam) and self._centre is not None:
            optimizer.centre = self._centre
        optimizer._warns_of_ranks = False  # `fit` does, once
        optimizer._ranks, optimizer._checks_batch = self._ranks, self._checks_batch
        return optimizer

    def _native_route(self, n: int) -> CpuRoute | None:
        optimizer = self._optimizer
        if not isinstance(optimizer, FusedOptimizer) or not losses.native_form(self._loss):
            return None
        if self._ranks is not None:
            return None
        weights = optimizer.layer.weights
        first, wanted = weights.hidden_weight, [False, *self._trainable]
        if not first.is_cpu or first.dtype != torch.float32 or checks.autocast_dtype(first):
            return None
        if backends.select(forced.choice.backend, first.device, first.dtype).name != "cpu":
            return None
        order, choice = checks.order_of(self._settings.norm), forced.choice
        request = planning.request_for(first, weights, order, wanted, "adam")._replace(n=n)
        if (
            choice.route is None
        ):  # with no call to pay for, it wins where one step's default is not it
            route, found = (
                defaults.fused_route(request, backends.load("cpu")),
                tuned.look_up(request),
            )
            tiling = found[1] if found and found[0] == route else None
            known = (route, tiling) in plan.candidates(request, backends.load("cpu"))
            choice = choice._replace(route=route, tiling=tiling if known else None)
        kernels = plan.make(request, choice).kernels
        return kernels if isinstance(kernels, CpuRoute) else None

    def most_steps(self) -> int:
        """How many to take before Python looks up again."""
        if self._native_route(1) is None:
            assert self._optimizer is not None
            replays = getattr(self._optimizer, "graph", False)
            return 50 if replays and graph.has_graphs(self._optimizer.layer.hidden_weight) else 1
        return max(1, int(NATIVE_SECONDS / (self._pace * max(self.width, 64)))) if self._pace else 1

    def advance(self, batches: Batches, factors: Sequence[float]) -> Tensor:
        """Returns each step's loss. Nothing waits for the device, but under the proximal method."""
        (samples, rows), settings, optimizer = batches, self._settings, self._optimizer
        if (route := self._native_route(rows.shape[1])) is None:
            steps = zip(rows, factors, strict=True)
            return torch.stack([self._step(samples.take(own), factor) for own, factor in steps])
        assert isinstance(optimizer, FusedOptimizer)
        loss, start = losses.native_form(self._loss), time.perf_counter()
        assert loss is not None
        self._set_rates(1.0)
        numbers = settings.penalty, settings.allowance, self._density
        stretch = Stretch(*samples, rows, factors, self._centre, loss, *numbers)
        found = route.run_stretch(optimizer.layer.weights, optimizer._next_step(), stretch)
        self._pace = (time.perf_counter() - start) / (len(rows) * max(self.width, 64))
        return found

    def _set_rates(self, factor: float) -> None:
        assert self._optimizer is not None
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def _step(self, batch: Samples, factor: float) -> Tensor:
        optimizer = self._optimizer
        assert optimizer is not None
        self._set_rates(factor)
        layer = optimizer.layer
        x = batch.x.to(layer.hidden_weight.dtype)
        if isinstance(optimizer, FusedOptimizer):
            return optimizer.train_step(x, batch.target, self._loss, batch.weight)
        with torch.enable_grad():
            loss = losses.value(self._loss, layer(x).to(x.dtype), batch.target, batch.weight)
        losses.refuse_other_leaves(loss, list(layer.parameters()))
        optimizer.zero_grad()
        loss.backward()
        if stored_step.all_finite(
            [loss, *(p.grad for p in layer.parameters() if p.grad is not None)]
        ):
            optimizer.step()
        else:
            self._skipped += 1
        return loss.detach()
