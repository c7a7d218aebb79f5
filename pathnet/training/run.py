"""One training run: its settings, and all the state that a checkpoint must hold."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from pathnet import checks
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.training import checkpoint, losses, shrink
from pathnet.training.adam import FusedAdam
from pathnet.training.batches import Samples, generator_for
from pathnet.training.history import History
from pathnet.training.neurons import Neurons
from pathnet.training.proximal import ProximalSGD

REVIEW_STEPS = 50
"""How often the history grows and the width may change."""


@dataclass(frozen=True)
class Settings:
    """What decides a run's result. A resumed run must have the same."""

    penalty: float
    allowance: float
    steps: int
    batch_size: int
    lr: float
    shrink: bool | Literal["drop"]
    method: Literal["adam", "proximal"]
    seed: int
    loss: str
    width: int

    def __post_init__(self) -> None:
        checks.check_nonnegative("penalty", self.penalty)
        checks.check_nonnegative("allowance", self.allowance)
        checks.check_count("steps", self.steps)
        checks.check_count("batch_size", self.batch_size)
        checks.check_positive("lr", self.lr)
        if self.seed < 0:
            raise ValueError(f"seed is {self.seed}; expected a whole number that is not negative")
        if self.shrink not in (True, False, "drop"):
            raise ValueError(f'shrink is {self.shrink!r}; expected True, False or "drop"')
        if self.method not in ("adam", "proximal"):
            raise ValueError(f'method is {self.method!r}; expected "adam" or "proximal"')
        if self.method == "proximal" and self.allowance:
            raise ValueError('an allowance needs method="adam"')

    @property
    def refines(self) -> bool:
        return self.shrink not in (False, "drop") and self.method == "adam"

    def lr_at(self, step: int) -> float:
        """The paper's two tenfold drops; when refining, a line to zero over the last 40%."""
        if self.refines:
            return self.lr * min(1, (1 - step / self.steps) / 0.4)
        return self.lr * 0.1 ** ((10 * step >= 7 * self.steps) + (10 * step >= 9 * self.steps))


class Run:
    def __init__(
        self, layer: TwoLayerReLU, settings: Settings, objective: shrink.Objective
    ) -> None:
        self.settings, self.objective = settings, objective
        self.step, self.history = 0, History()
        self._trainable = [w is not None and w.requires_grad for w in layer.weights]
        self._refines = settings.refines and all(p.requires_grad for p in layer.parameters())
        self._init_scale = layer.init_scale
        self._mean = objective.probe.x.mean(0)
        self._centred = False  # the layer's bias is then that for the input x − mean
        self._losses: list[Tensor] = []  # since the last review
        named = layer.weights._asdict().items()
        copies = {name: checks.dense(w.detach()).clone() for name, w in named if w is not None}
        self._adopt(Neurons(copies))

    def _layer_of(self, weights: Weights) -> TwoLayerReLU:
        layer = TwoLayerReLU.from_weights(*weights)
        layer.init_scale = self._init_scale
        for parameter, trainable in zip(layer.weights, self._trainable, strict=True):
            if parameter is not None:
                parameter.requires_grad_(trainable)
        return layer

    def _adopt(self, neurons: Neurons) -> None:
        self._layer, settings = self._layer_of(neurons.weights), self.settings
        self._optimizer: FusedAdam | ProximalSGD
        if settings.method == "proximal":
            self._optimizer = ProximalSGD(self._layer, settings.lr, settings.penalty)
            return
        self._optimizer = FusedAdam(
            self._layer,
            settings.lr,
            settings.penalty,
            allowance=settings.allowance,
            graph=isinstance(self.objective.loss, losses.Loss),
        )
        for name, parameter in self._layer.named_parameters():
            self._optimizer.state[parameter] = neurons.state(name)

    def _weights(self) -> Weights:
        """For the input as the user gives it."""
        weights = Weights._make(w if w is None else w.detach() for w in self._layer.weights)
        if not self._centred or weights.hidden_bias is None:
            return weights
        return weights._replace(
            hidden_bias=weights.hidden_bias - weights.hidden_weight @ self._mean
        )

    def layer(self) -> TwoLayerReLU:
        """The layer so far. It shares memory with the run."""
        return self._layer_of(self._weights())

    def advance(self, batch: Samples) -> None:
        optimizer, loss_function = self._optimizer, self.objective.loss
        optimizer.param_groups[0]["lr"] = self.settings.lr_at(self.step)
        x = batch.x - self._mean if self._centred else batch.x
        if isinstance(optimizer, FusedAdam):
            loss = optimizer.train_step(x, batch.target, loss_function, batch.weight)
        else:
            with torch.enable_grad():
                loss = losses.value(loss_function, self._layer(x), batch.target, batch.weight)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        self._losses.append(loss.detach())
        self.step += 1

    def review_is_due(self) -> bool:
        return self.step % REVIEW_STEPS == 0 or self.step == self.settings.steps

    @torch.no_grad()
    def review(self, validation: Samples | None) -> None:
        """Change the neurons if that is due, and add to the history."""
        recent = torch.stack(self._losses)
        if not recent.isfinite().any():
            raise FloatingPointError(
                f"the loss is not finite at step {self.step}; lower lr, or rescale the data"
            )
        self._losses = []
        if self.settings.shrink:
            self._reshape()
        layer, measured = self.layer(), torch.nan
        if validation is not None:
            measured = float(
                losses.value(self.objective.loss, layer(validation.x), *validation[1:])
            )
        loss = float(recent[recent.isfinite()].mean())
        self.history.add(self.step, loss, float(layer.path_norm()), layer.width, measured)

    def _reshape(self) -> None:
        settings, weights = self.settings, self._weights()
        neurons = original = Neurons.of(self._layer, self._optimizer)
        if self._centred and weights.hidden_bias is not None:
            neurons.tensors["hidden_bias"].copy_(weights.hidden_bias)
        self._centred = False

        # The proximal step leaves exact zeros, and no jitter.
        jitter = settings.lr_at(self.step - 1) if settings.method == "adam" else 0.0
        dead = shrink.dead_neurons(weights, self.objective, jitter)
        if len(dead):
            neurons = shrink.without(neurons, dead)

        narrow = len(neurons.weights.hidden_weight) <= shrink.NARROW
        if self._refines and settings.penalty and narrow and self.step < 0.85 * settings.steps:
            shrink.rebalance_(neurons, settings.lr)
            if self.step < 0.7 * settings.steps and self.step % (2 * REVIEW_STEPS) == 0:
                width = min(shrink.WORKING_WIDTH, settings.width)
                neurons = shrink.split(neurons, width, generator_for(settings.seed, 1, self.step))
            self._centred = shrink.may_centre(neurons.weights, self._mean)
            if self._centred:
                neurons.tensors["hidden_bias"].add_(neurons.weights.hidden_weight @ self._mean)
        if neurons is not original:
            self._adopt(neurons)

    def save(self, path: Path, fingerprint: int) -> None:
        tensors = Neurons.of(self._layer, self._optimizer).tensors
        if self._centred and (bias := self._weights().hidden_bias) is not None:
            tensors.update(centred_bias=tensors["hidden_bias"], hidden_bias=bias)
        run = {
            "settings": {**dataclasses.asdict(self.settings), "data": fingerprint},
            "step": self.step,
            "history": dataclasses.asdict(self.history),
            "recent_losses": [float(loss) for loss in self._losses],
        }
        checkpoint.write(path, tensors, run)

    def restore(self, path: Path, fingerprint: int) -> None:
        tensors, run = checkpoint.read(path)
        for name, value in {**dataclasses.asdict(self.settings), "data": fingerprint}.items():
            if run["settings"][name] != value:
                raise ValueError(
                    f"{path} is another run's checkpoint: its {name} is "
                    f"{run['settings'][name]!r}, and this run's is {value!r}"
                )
        if _signature(Neurons(tensors).weights) != _signature(self._layer.weights):
            raise ValueError(f"{path} holds a layer of other sizes, biases or dtype")
        self._centred = "centred_bias" in tensors
        if self._centred:
            tensors["hidden_bias"] = tensors.pop("centred_bias")
        self._adopt(Neurons({name: t.to(self._mean.device) for name, t in tensors.items()}))
        self.step, self.history = run["step"], History(**run["history"])
        self._losses = list(self._mean.new_tensor(run["recent_losses"]))


def _signature(weights: Weights) -> tuple[object, ...]:
    sizes = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
    return *sizes, *(w if w is None else w.dtype for w in weights)
