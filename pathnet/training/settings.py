"""What decides a run's result. A resumed run must have the same."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pathnet.dispatch import checks
from pathnet.functional import NormName
from pathnet.layer import TwoLayerReLU

REVIEW_STEPS = 50
"""How often the width may change, and by default the history grows."""

FULL_RATE = 0.6
"""The fraction of a run after which the "linear" schedule falls, and the default stops growing."""

PATIENCE_SECONDS = 0.25
"""The longest that one stretch of steps should keep Ctrl-C waiting."""

Shrink = bool | Literal["drop"]
Method = Literal["adam", "sgd", "proximal"]
Schedule = Literal["steps", "linear", "constant"] | Callable[[int], float] | None


@dataclass(frozen=True)
class RunSettings:
    """Those with a default may be absent from a checkpoint."""

    penalty: float
    allowance: float
    steps: int
    batch_size: int | None
    lr: float | Mapping[str, float]
    shrink: Shrink
    method: Method
    seed: int
    loss: str
    width: int
    norm: NormName = "l1"
    power: int = 1
    schedule: Schedule = None
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for name in ("penalty", "allowance", "momentum", "weight_decay"):
            checks.check_nonnegative(name, getattr(self, name))
        checks.check_count("steps", self.steps)
        if self.batch_size is not None:
            checks.check_count("batch_size", self.batch_size)
        checks.check_positive("lr", max(self.rates))
        if self.seed < 0:
            raise ValueError(f"seed is {self.seed}; expected a whole number that is not negative")
        if self.shrink not in (True, False, "drop"):
            raise ValueError(f'shrink is {self.shrink!r}; expected True, False or "drop"')
        if self.method not in ("adam", "sgd", "proximal"):
            raise ValueError(f'method is {self.method!r}; expected "adam", "sgd" or "proximal"')
        if not callable(self.schedule) and self.schedule not in (
            None,
            "steps",
            "linear",
            "constant",
        ):
            raise ValueError(
                f'schedule is {self.schedule!r}; expected "steps", "linear", "constant" '
                "or a function"
            )
        if self.momentum and self.method != "sgd":
            raise ValueError('momentum needs method="sgd"')
        if self.method == "proximal":
            extras = {"an allowance": self.allowance, "weight_decay": self.weight_decay}
            extras["an lr for each parameter"] = isinstance(self.lr, Mapping)
            for name in filter(extras.__getitem__, extras):
                raise ValueError(f'{name} needs method="adam" or "sgd"')

    @property
    def rates(self) -> list[float]:
        return list(self.lr.values()) if isinstance(self.lr, Mapping) else [self.lr]

    @property
    def refines(self) -> bool:
        """Refinement rescales neurons, which would undo a decay or a rate for each parameter."""
        plain_adam = self.method == "adam" and not self.weight_decay and len(self.rates) == 1
        return self.shrink not in (False, "drop") and plain_adam

    def solves(self, layer: TwoLayerReLU) -> bool:
        return self.refines and all(w is None or w.requires_grad for w in layer.weights)

    def rate_factor(self, step: int, fell_back_at: int | None = None) -> float:
        """After a fallback, the plain recipe's schedule spans the steps that are left."""
        if fell_back_at is not None and self.schedule is None:
            return _in_steps(step - fell_back_at, self.steps - fell_back_at)
        schedule = self.schedule or ("linear" if self.refines else "steps")
        if callable(schedule):
            checks.check_nonnegative(f"schedule({step})", factor := float(schedule(step)))
            return factor
        if schedule == "steps":
            return _in_steps(step, self.steps)
        return min(1, (1 - step / self.steps) / (1 - FULL_RATE)) if schedule == "linear" else 1.0

    def as_record(self) -> dict[str, Any]:
        """For JSON. A schedule that is a function is known by some of its values."""
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if callable(self.schedule):
            record["schedule"] = [self.rate_factor(self.steps * part // 16) for part in range(16)]
        return record

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        fields = dataclasses.fields(cls)
        return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


def _in_steps(step: int, steps: int) -> float:
    return 0.1 ** ((10 * step >= 7 * steps) + (10 * step >= 9 * steps))
