"""The settings that decide a run's result. A resumed run must have the same ones."""

import dataclasses
import json
import operator
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pathnet.dispatch import checks
from pathnet.functional import NormName

EVAL_STEPS = 50
"""The steps between two periodic evaluations, at which the neurons may change."""

FULL_RATE = 0.6
"""The fraction of a run after which the "linear" schedule falls, and the solver adds no neurons."""

RESPONSE_SECONDS = 0.25
"""The longest that one run of steps should keep Ctrl-C waiting."""

DEFAULT_BETAS = (0.9, 0.999)
SCHEDULES = ("steps", "linear", "constant")

Shrink = bool | Literal["drop"]
Mode = Literal["full width", "drop", "solver"]
Method = Literal["adam", "sgd", "proximal"]
Schedule = Literal["steps", "linear", "constant"] | Callable[[int], float] | None


@dataclass(frozen=True)
class RunSettings:
    """The arguments of `fit`, and the layer's options. Old checkpoints lack those with defaults."""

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
    output_scale: float = 1.0
    frozen: tuple[str, ...] = ()  # the names of the parameters that need no gradient
    schedule: Schedule = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = DEFAULT_BETAS

    def __post_init__(self) -> None:
        for name in ("penalty", "allowance", "momentum", "weight_decay"):
            checks.check_nonnegative(name, getattr(self, name))
        checks.check_count("steps", self.steps)
        if self.batch_size is not None:
            checks.check_count("batch_size", self.batch_size)
        if isinstance(self.lr, Mapping):
            for name, rate in self.lr.items():
                checks.check_nonnegative(f"lr[{name!r}]", rate)
            if not any(self.rates):
                raise ValueError(f"lr is {self.lr}; give some parameter a positive learning rate")
        else:
            checks.check_positive("lr", self.lr)
        if self.seed < 0:
            raise ValueError(f"seed is {self.seed}; expected an integer that is not negative")
        is_named = isinstance(self.schedule, str) and self.schedule in SCHEDULES
        if not (is_named or self.schedule is None or callable(self.schedule)):
            raise ValueError(
                f'schedule is {self.schedule!r}; expected "steps", "linear", "constant" or a '
                "function from the step to a factor of lr, as LambdaLR takes"
            )
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas is {self.betas}; expected two numbers in [0, 1)")
        self._check_method()

    def _check_method(self) -> None:
        method = self.method
        if method not in ("adam", "sgd", "proximal"):
            raise ValueError(f'method is {method!r}; expected "adam", "sgd" or "proximal"')
        if self.momentum and method != "sgd":
            raise ValueError(f'momentum={self.momentum} needs method="sgd", got {method!r}')
        if self.betas != DEFAULT_BETAS and method != "adam":
            raise ValueError(f'betas={self.betas} needs method="adam", got {method!r}')
        if method != "proximal":
            return
        remedy = 'needs method="adam" or "sgd", got "proximal"'
        if self.allowance:
            raise ValueError(f"allowance={self.allowance} {remedy}")
        if self.weight_decay:
            raise ValueError(f"weight_decay={self.weight_decay} {remedy}")
        if isinstance(self.lr, Mapping):
            raise ValueError(f"an lr for each parameter {remedy}")
        if self.penalty and (frozen := [name for name in self.frozen if name != "output_bias"]):
            raise ValueError(
                f"the proximal step moves all of a neuron's weights, and {frozen[0]} is frozen; "
                'unfreeze it, or use method="adam" or "sgd"'
            )

    @property
    def rates(self) -> list[float]:
        return list(self.lr.values()) if isinstance(self.lr, Mapping) else [self.lr]

    @property
    def mode(self) -> Mode:
        """The algorithm that runs. With some settings, `shrink=True` only drops dead neurons.

        The solver rescales neurons. That would undo weight decay, a learning rate for each
        parameter, and frozen parameters.
        """
        if not self.shrink:
            return "full width"
        is_plain_adam = self.method == "adam" and not self.weight_decay and len(self.rates) == 1
        return "solver" if self.shrink != "drop" and is_plain_adam and not self.frozen else "drop"

    @property
    def folded_scale(self) -> float:
        """The factor by which the output weights are multiplied for the length of the run.

        The solver's result depends only on the function, so it folds `output_scale` into them.
        """
        return self.output_scale if self.mode == "solver" else 1.0

    @property
    def applied_scale(self) -> float:
        """The output scale that is left for the kernels to apply."""
        return self.output_scale / self.folded_scale

    def rate_factor(self, step: int, fell_back_at: int | None = None) -> float:
        """Return the schedule's value. After a fallback, the default one spans the steps left."""
        if fell_back_at is not None and self.schedule is None:
            return _two_drops(step - fell_back_at, self.steps - fell_back_at)
        schedule = self.schedule or ("linear" if self.mode == "solver" else "steps")
        if callable(schedule):
            factor = as_number(f"schedule({step})", schedule(step))
            checks.check_nonnegative(f"schedule({step})", factor)
            return factor
        if schedule == "steps":
            return _two_drops(step, self.steps)
        return min(1, (1 - step / self.steps) / (1 - FULL_RATE)) if schedule == "linear" else 1.0

    def as_record(self) -> dict[str, Any]:
        """Return the settings as JSON holds them. Sixteen values stand for a schedule function."""
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if callable(self.schedule):
            record["schedule"] = [self.rate_factor(self.steps * part // 16) for part in range(16)]
        return record | {"frozen": list(self.frozen), "betas": list(self.betas)}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the values that hold where a checkpoint lacks a setting, as JSON holds them."""
        fields = [f for f in dataclasses.fields(cls) if f.default is not dataclasses.MISSING]
        return json.loads(json.dumps({field.name: field.default for field in fields}))


def _two_drops(step: int, steps: int) -> float:
    if 10 * step < 7 * steps:
        return 1.0
    return 0.1 if 10 * step < 9 * steps else 0.1**2


def as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"{name} must be a number, got {reprlib.repr(value)}") from None


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def as_rates(lr: Any) -> float | dict[str, float]:
    if isinstance(lr, Mapping):
        return {name: as_number(f"lr[{name!r}]", rate) for name, rate in lr.items()}
    return as_number("lr", lr)


def as_shrink(shrink: Any) -> Shrink:
    """Return True, False or "drop" as Python's own value, which a checkpoint can hold."""
    choices: tuple[Shrink, ...] = (True, False, "drop")
    if getattr(shrink, "ndim", 0) or shrink not in choices:
        raise ValueError(f'shrink is {shrink!r}; expected True, False or "drop"')
    return choices[choices.index(shrink)]


def as_betas(betas: Any) -> tuple[float, float]:
    try:
        first, second = map(float, betas)
    except (TypeError, ValueError) as error:
        raise type(error)(f"betas must be a pair of numbers, got {betas!r}") from None
    return first, second
