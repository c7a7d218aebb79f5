"""Taking a run's steps, on the layer as it is between two changes of its neurons."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels import stored_step
from pathnet.kernels.contract import Stretch, Weights
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.adam import FusedAdam
from pathnet.optim.batch import Batch
from pathnet.optim.fused import FusedOptimizer
from pathnet.optim.losses import LossFunction
from pathnet.optim.proximal import ProximalSGD
from pathnet.optim.sgd import FusedSGD
from pathnet.sharding.ranks import Ranks
from pathnet.training.data.batches import Batches
from pathnet.training.settings import PATIENCE_SECONDS, REVIEW_STEPS, RunSettings
from pathnet.training.width.neurons import Neurons

LEAST_CAPACITY = 256


def capacity(width: int, most: int) -> int:
    """A replayed layer has room for a power of two, so that few widths need a new CUDA graph.

    The spare neurons are all zeros, and so get no gradient.
    """
    return max(width, min(most, max(LEAST_CAPACITY, 1 << (width - 1).bit_length())))


class Stepper:
    def __init__(
        self,
        settings: RunSettings,
        loss: LossFunction,
        trainable: Sequence[bool],
        centre: Tensor | None,
        density: float,
        ranks: Ranks | None,
        is_stream: bool,
    ) -> None:
        self._ranks, self._is_stream = ranks, is_stream
        self._settings, self._loss, self._trainable = settings, loss, trainable
        self._centre, self._density = centre, density
        # Only a built-in loss can run natively or be replayed, and ranks must meet at each step.
        alone = ranks is None and settings.method != "proximal"
        self._native_loss = losses.native_form(loss) if alone else None
        self._optimizer: FusedOptimizer | ProximalSGD | None = None
        self._skipped, self._may_loop = 0, self._native_loss is not None
        self._seconds = 0.0  # for each neuron and step, in the last call of the native loop

    @property
    def skipped_steps(self) -> int:
        return self._skipped + getattr(self._optimizer, "skipped_steps", 0)

    def neurons(self) -> Neurons:
        """They share the layer's memory."""
        assert self._optimizer is not None
        return Neurons.of(self._optimizer.layer, self._optimizer).first(self.width)

    def weights(self) -> Weights:
        """Each fills its storage. They share the layer's memory unless that has spare neurons."""
        assert self._optimizer is not None
        is_whole = self.width == self._optimizer.layer.width
        return (self.neurons() if is_whole else self.neurons().without_state().cloned()).weights

    def adopt(self, neurons: Neurons) -> None:
        self.width, like = neurons.width, neurons.weights.hidden_weight
        self._replays = self._native_loss is not None and graph.has_graphs(like)
        room = capacity(self.width, self._settings.width) if self._replays else self.width
        neurons, optimizer = neurons.padded(room), self._optimizer
        if optimizer is not None and optimizer.layer.width == room:
            own = Neurons.of(optimizer.layer, optimizer).tensors
            if own.keys() == neurons.tensors.keys():
                for name, tensor in neurons.tensors.items():
                    own[name].copy_(tensor)
                return
        self._skipped = self.skipped_steps
        settings = self._settings
        layer = TwoLayerReLU.from_weights(
            *neurons.weights, norm=settings.norm, power=settings.power
        )
        for parameter, trainable in zip(layer.weights, self._trainable, strict=True):
            if parameter is not None:
                parameter.requires_grad_(trainable)
        self._optimizer = self._make_optimizer(layer)
        for name, parameter in layer.named_parameters():
            self._optimizer.state[parameter] = neurons.state(name)
        if isinstance(self._optimizer, FusedOptimizer):
            self._optimizer.join_run(self._ranks, self._is_stream, self._centre)
        self._rates = [group["lr"] for group in self._optimizer.param_groups]

    def _make_optimizer(self, layer: TwoLayerReLU) -> FusedOptimizer | ProximalSGD:
        s, lr = self._settings, self._settings.lr
        if isinstance(lr, Mapping) and self._ranks is not None and self._ranks.rank:
            lr = {name: rate for name, rate in lr.items() if name != "output_bias"}
        if s.method == "proximal":
            return ProximalSGD(layer, s.rates[0], s.penalty)
        shared: dict[str, Any] = {"allowance": s.allowance, "weight_decay": s.weight_decay}
        if s.method == "sgd":
            return FusedSGD(layer, lr, s.penalty, s.momentum, graph=self._replays, **shared)
        return FusedAdam(layer, lr, s.penalty, graph=self._replays, **shared)

    def most_steps(self) -> int:
        """How many to ask the source for. The native loop cannot stop between them."""
        if self._seconds:
            return max(1, int(PATIENCE_SECONDS / (self._seconds * max(self.width, 64))))
        return 1 if self._may_loop else REVIEW_STEPS

    def advance(
        self, batches: Batches, factors: Sequence[float], taken: Callable[[Tensor], bool]
    ) -> None:
        """`taken` gets the losses of one step or more, and says whether to stop there.

        Nothing waits for the device, but under the proximal method.
        """
        (samples, rows), s, start = batches, self._settings, time.perf_counter()
        if self._may_loop:
            assert isinstance(self._optimizer, FusedOptimizer)
            assert self._native_loss is not None
            self._set_rates(1.0)
            numbers = s.penalty, s.allowance, self._density
            stretch = Stretch(*samples, rows, factors, self._native_loss, *numbers)
            if (found := self._optimizer.run_natively(stretch)) is not None:
                self._seconds = (time.perf_counter() - start) / (len(rows) * max(self.width, 64))
                taken(found)
                return
            self._may_loop = False
        optimizer, work = self._optimizer, None
        assert optimizer is not None
        dtype = optimizer.layer.hidden_weight.dtype
        for (x, target, weight), factor in zip(batches.each(), factors, strict=True):
            self._set_rates(factor)
            x = checks.dense(x.to(dtype))
            if work is not None:  # the batches are checked, and all of one form
                loss = work(x, target, *[] if weight is None else [weight])[0]
            else:
                loss = self._step(batch := Batch(x, target, self._loss, weight))
                if isinstance(optimizer, FusedOptimizer) and len(rows) > 1:
                    work = optimizer.prepared_step(batch)
            if taken(loss[None]):
                return

    def _set_rates(self, factor: float) -> None:
        assert self._optimizer is not None
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def _step(self, batch: Batch) -> Tensor:
        optimizer = self._optimizer
        assert optimizer is not None
        if isinstance(optimizer, FusedOptimizer):
            return optimizer.train_step(*batch[:4])
        optimizer.zero_grad()
        with batch.precision():
            loss = batch.backward(optimizer.layer, None)[0]
        gradients = [p.grad for p in optimizer.layer.parameters() if p.grad is not None]
        if stored_step.all_finite([loss, *gradients]):
            optimizer.step()
        else:
            self._skipped += 1
        return loss
