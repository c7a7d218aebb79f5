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
from pathnet.modules import finding, padding
from pathnet.modules.adapters import mark_of
from pathnet.modules.blocks import Block
from pathnet.modules.finding import Named

WIDTH_SETTINGS = {finding.T5: "d_ff", finding.OPT: "ffn_dim"}
"""Where a Hugging Face configuration keeps its blocks' width."""


class _Site(NamedTuple):
    """The modules that hold a block's two sides. A `TwoLayerReLU` holds both."""

    first: Any
    last: Any

    @property
    def output_side(self) -> tuple[Tensor, Tensor | None]:
        if self.first is self.last:
            return self.last.output_weight, self.last.output_bias
        return self.last.weight, self.last.bias

    def watch(self, visit: Callable[[Tensor], object]) -> Any:
        """Calls visit(activations) in each forward."""

        def hook(module: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
            hidden = arguments[0] if arguments else keywords["x" if "x" in keywords else "input"]
            if self.first is self.last:
                hidden = F.linear(hidden, module.hidden_weight, module.hidden_bias).relu()
            visit(hidden)

        return self.last.register_forward_pre_hook(hook, with_kwargs=True)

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
    """A copy that keeps a fraction of each block's neurons, those that matter most on the batches.

    Neurons rank by their mean squared activation times ‖a‖₂². The copy's `pruning_errors` gives,
    for each block, the relative error of its output on the batches. Unlike `prune`'s, that is no
    bound for other inputs. The blocks are those of `fuse`, and each `TwoLayerReLU`. Padding
    does not count, where a Hugging Face model or one of PyTorch's transformer layers has its mask.

    Args:
        batches: tensors, or dicts of keyword arguments. The model runs on them in eval mode.

    >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
    >>> prune_on_data(model, [torch.rand(100, 8)], keep=0.25)[0].out_features
    16
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}; expected a fraction above 0, up to 1")
    if isinstance(batches, Tensor | Mapping) or not (batches := list(batches)):
        raise ValueError("batches must hold one or more tensors, or dicts of keyword arguments")
    smaller = copy.deepcopy(model)
    sites = _sites(smaller, blocks or {})
    squares: dict[str, Tensor] = {}
    errors: dict[str, Tensor] = {}

    def measure(name: str, hidden: Tensor) -> None:
        if len(hidden):
            squares[name] = squares.get(name, 0) + hidden.square().sum(0, dtype=torch.float64)

    _run(smaller, batches, sites, measure)
    kept = {}
    for name, site in sites.items():
        if name not in squares or not squares[name].isfinite().all():
            raise ValueError(f"on these batches {name} saw no row, or gave NaN or inf")
        scores = squares[name] * site.output_side[0].detach().double().square().sum(0)
        best = scores.argsort(descending=True, stable=True)[: max(1, round(keep * len(scores)))]
        kept[name] = best.sort().values

    def compare(name: str, hidden: Tensor) -> None:
        weight, bias = sites[name].output_side
        weight, bias = weight.to(hidden), bias if bias is None else bias.to(hidden)
        lost = F.linear(hidden.index_fill(1, kept[name], 0), weight)
        sizes = [y.square().sum() for y in (lost, F.linear(hidden, weight, bias))]
        errors[name] = errors.get(name, 0) + torch.stack(sizes).double()

    _run(smaller, batches, sites, compare)
    with torch.no_grad():
        for name, site in sites.items():
            site.keep_(kept[name])
    _record_widths(smaller)
    found = {name: float(lost and (lost / whole).sqrt()) for name, (lost, whole) in errors.items()}
    smaller.pruning_errors = found  # type: ignore[assignment]
    return smaller


def _sites(model: nn.Module, named: Named) -> dict[str, _Site]:
    sites, reasons = {}, []
    for prefix, module, names in finding.named_modules(model, named):
        if isinstance(module, TwoLayerReLU):
            hooks.check_own_forward(module, "prune_on_data")
            checks.check_power_one(module.power, "prune_on_data", "it refits a plain ReLU")
            if not all(w is None or isinstance(w, nn.Parameter) for w in module.weights):
                raise TypeError("prune_on_data cannot narrow weights that a hook computes")
            sites[prefix[:-1]] = _Site(module, module)
        names = names or mark_of(module).named
        for block in finding.blocks_of(module, names):
            if reason := block.why_not_plain() or _why_shared(block, names):
                reasons.append(f"{prefix}{block.names[0]}: {reason}")
            else:
                sites[prefix + block.names[0]] = _Site(block.parts[0], block.parts[-1])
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


def _why_shared(block: Block, named: tuple[str, ...] | None) -> str | None:
    """Narrowing a Linear that its owner also uses elsewhere would break that use."""
    if named or finding.has_known_code(block.owner) or block.doubt:
        return None
    proof, ends = finding.proof_for(block.owner), {block.names[0], block.names[-1]}
    others = [names for names in proof.blocks if names != block.names]
    used = ends & set(proof.function.__code__.co_names).union(*others)
    return f"{min(used)} is also used outside the block" if used else None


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
        masks = padding.Masks(model, stack)

        def seen(name: str, hidden: Tensor) -> None:
            rows = masks.real_rows(hidden)
            visit(name, rows.to(torch.promote_types(rows.dtype, torch.float32)))

        for name, site in sites.items():
            stack.enter_context(site.watch(functools.partial(seen, name)))
        model.eval()
        for batch in batches:
            model(**batch) if isinstance(batch, Mapping) else model(batch)


def _record_widths(model: nn.Module) -> None:
    """So that the original library builds each narrower model when it loads it."""
    for module in filter(padding.is_pretrained, model.modules()):
        for kind, setting in WIDTH_SETTINGS.items():
            owners = [owner for owner in module.modules() if finding.known_kind(owner) == kind]
            widths = {getattr(owner, finding.KNOWN[kind][0]).out_features for owner in owners}
            if len(widths) == 1 and hasattr(module.config, setting):
                setattr(module.config, setting, widths.pop())
