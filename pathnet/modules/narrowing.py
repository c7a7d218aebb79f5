"""A narrower copy of a model, with each block's neurons chosen on the user's data."""

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathnet import hooks
from pathnet.dispatch import checks
from pathnet.layer import TwoLayerReLU
from pathnet.modules.blocks import Named, blocks_in

WIDTH_SETTINGS = ("d_ff", "ffn_dim")
"""Where a Hugging Face configuration keeps its blocks' width."""


class _Site(NamedTuple):
    """The modules that hold a block's two sides. A `TwoLayerReLU` holds both."""

    first: Any
    last: Any

    @property
    def output_weight(self) -> Tensor:
        return self.last.output_weight if self.first is self.last else self.last.weight

    def watch(self, visit: Callable[[Tensor], object]) -> Any:
        """Calls visit(activations) in each forward."""

        def hook(module: Any, inputs: tuple[Tensor, ...]) -> None:
            hidden = inputs[0]
            if self.first is self.last:
                hidden = F.linear(hidden, module.hidden_weight, module.hidden_bias).relu()
            visit(hidden.reshape(-1, hidden.shape[-1]).float())

        return self.last.register_forward_pre_hook(hook)

    def keep_(self, neurons: Tensor) -> None:
        names = (
            ("hidden_weight", "hidden_bias", "output_weight")
            if self.first is self.last
            else ("weight", "bias", "weight")
        )
        for module, name, axis in zip(
            (self.first, self.first, self.last), names, (0, 0, 1), strict=True
        ):
            if (old := getattr(module, name)) is not None:
                setattr(
                    module, name, nn.Parameter(old.index_select(axis, neurons), old.requires_grad)
                )
        if self.first is not self.last:
            self.first.out_features = self.last.in_features = len(neurons)


def prune_on_data(
    model: nn.Module,
    batches: Iterable[Tensor | Mapping[str, Any]],
    keep: float = 0.5,
    *,
    blocks: Named | None = None,
) -> nn.Module:
    """A copy that keeps a share of each block's neurons: those that matter most on these batches.

    Neurons rank by their mean squared activation times ‖a‖₂². The copy's `pruning_errors` gives,
    for each block, the relative error of its output on the batches. Unlike `prune`'s, that is no
    bound for other inputs. The blocks are those of `fuse`, and each `TwoLayerReLU`.

    Args:
        batches: tensors, or dicts of keyword arguments. The model runs on them in eval mode.

    >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
    >>> prune_on_data(model, [torch.rand(100, 8)], keep=0.25)[0].out_features
    16
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}; expected a share above 0, up to 1")
    if isinstance(batches, Tensor | Mapping) or not (batches := list(batches)):
        raise ValueError("batches must hold one or more tensors, or dicts of keyword arguments")
    smaller = copy.deepcopy(model)
    sites = _sites(smaller, blocks or {})
    squares: dict[str, Tensor] = {}
    errors: dict[str, Tensor] = {}

    def measure(name: str, hidden: Tensor) -> None:
        squares[name] = squares.get(name, 0) + hidden.square().sum(0, dtype=torch.float64)

    _run(smaller, batches, sites, measure)
    kept = {}
    for name, site in sites.items():
        if name not in squares or not squares[name].isfinite().all():
            raise ValueError(f"on these batches {name} did not run, or gave NaN or inf")
        scores = squares[name] * site.output_weight.detach().double().square().sum(0)
        best = scores.argsort(descending=True, stable=True)[: max(1, round(keep * len(scores)))]
        kept[name] = best.sort().values

    def compare(name: str, hidden: Tensor) -> None:
        weight = sites[name].output_weight.float()
        sizes = [
            F.linear(h, weight).square().sum()
            for h in (hidden.index_fill(1, kept[name], 0), hidden)
        ]
        errors[name] = errors.get(name, 0) + torch.stack(sizes).double()

    _run(smaller, batches, sites, compare)
    before = {len(square) for square in squares.values()}
    with torch.no_grad():
        for name, site in sites.items():
            site.keep_(kept[name])
    _record_width(smaller, before, {len(neurons) for neurons in kept.values()})
    found = {
        name: float((lost / whole).nan_to_num().sqrt()) for name, (lost, whole) in errors.items()
    }
    smaller.pruning_errors = found  # type: ignore[assignment]
    return smaller


def _sites(model: nn.Module, named: Named) -> dict[str, _Site]:
    sites, reasons = {}, []
    for name, block in blocks_in(model, named):
        if reason := block.why_no_block():
            reasons.append(f"{name}: {reason}")
        else:
            sites[name] = _Site(block.parts[0], block.parts[-1])
    for name, module in model.named_modules():
        if isinstance(module, TwoLayerReLU):
            hooks.check_own_forward(module, "prune_on_data")
            checks.check_power_one(module.power, "prune_on_data", "it refits a plain ReLU")
            sites[name] = _Site(module, module)
    if not sites:
        raise ValueError(f"the model has no block to prune{'; ' + reasons[0] if reasons else ''}")
    holders = collections.Counter(
        id(part)
        for m in model.modules()
        for part in (*m._parameters.values(), *m._modules.values())
    )
    for name, site in sites.items():
        parts = [
            *site.first.parameters(),
            *site.last.parameters(),
            *(site if site.first is not site.last else ()),
        ]
        if any(holders[id(part)] > 1 for part in parts):
            raise ValueError(f"{name}'s weights are tied to others, which pruning would break")
    return sites


@torch.no_grad()
def _run(
    model: nn.Module,
    batches: list[Any],
    sites: dict[str, _Site],
    visit: Callable[[str, Tensor], None],
) -> None:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for name, site in sites.items():
            stack.enter_context(site.watch(functools.partial(visit, name)))
        model.eval()
        for batch in batches:
            model(**batch) if isinstance(batch, Mapping) else model(batch)


def _record_width(model: nn.Module, before: set[int], after: set[int]) -> None:
    """So that the original library builds the narrower model when it loads it."""
    for module in model.modules() if len(before) == 1 else ():
        for name in WIDTH_SETTINGS:
            if getattr(getattr(module, "config", None), name, None) in before:
                setattr(module.config, name, min(after))
