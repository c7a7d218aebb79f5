"""A narrower copy of a model, with each block's neurons chosen on the user's data."""

import collections
import copy
import functools
import warnings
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
from pathnet.modules.blocks import Block, check_model
from pathnet.modules.finding import Named

WIDTH_SETTINGS = {finding.T5: "d_ff", finding.OPT: "ffn_dim"}
"""Where a Hugging Face configuration keeps its blocks' width."""


class _Site(NamedTuple):
    """The modules that hold a block's two sides. A `TwoLayerReLU` holds both."""

    first: Any
    last: Any

    @property
    def output_side(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias that map the activations to the output."""
        if self.first is self.last:
            return self.last.function_weights[2:]
        return self.last.weight, self.last.bias

    def watch(self, visit: Callable[[Tensor], object]) -> Any:
        """Register a hook that calls `visit(activations)` in each forward. Return its handle."""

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
    """Return a copy of a model that keeps a fraction of each block's neurons, chosen on your data.

    Neurons rank by their mean squared activation times the squared ℓ₂ norm of their output weights.
    The blocks are those that `fuse` finds, and each `TwoLayerReLU`. A warning names any that cannot
    be narrowed. Padding does not count, if a Hugging Face model or one of PyTorch's transformer
    layers gets its mask.

    Args:
        model: the model, which is left as it is.
        batches: input tensors, or dicts of keyword arguments. The copy runs on them in eval mode.
        keep: the fraction of each block's neurons that stays, above 0 and at most 1.
        blocks: further blocks, named as for `fuse`.

    Returns:
        The narrower copy. Its `pruning_errors` maps each block's name to the relative error of its
        output on the batches. Unlike the tolerance of `prune`, it does not bound other inputs.

    Raises:
        TypeError: if a layer has its own `forward`, or weights that a mask or a hook computes, or
            if the model does not take the batches.
        ValueError: if no block can be narrowed, a block's weights are tied to others, a layer has a
            power above 1, or the batches give a block no rows or non-finite activations.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> prune_on_data(model, [torch.rand(100, 8)], keep=0.25)[0].out_features
        16
    """
    check_model(model)
    checks.check_number("keep", keep)
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}; it must be a fraction above 0, up to 1")
    if isinstance(batches, Tensor | Mapping):
        raise ValueError(f"batches is a single {type(batches).__name__}; pass a list of batches")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"batches is {batches!r}; pass a list of batches")
    if not (batches := list(batches)):
        raise ValueError(
            "batches is empty; pass one or more tensors, or dicts of keyword arguments"
        )
    smaller = _copy_of(model)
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
            raise ValueError(
                f"on these batches {name} saw no row, or gave NaN or inf; pass finite "
                "batches that reach it"
            )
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
    smaller.pruning_errors = {  # type: ignore[assignment]
        name: float((lost / whole).sqrt()) if lost else 0.0
        for name, (lost, whole) in errors.items()
    }
    return smaller


def _copy_of(model: nn.Module) -> nn.Module:
    """Return a deep copy. `deepcopy` alone refuses the weights that a mask or a hook computed."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def _sites(model: nn.Module, named: Named) -> dict[str, _Site]:
    sites, reasons, left = {}, [], []
    for prefix, module, names in finding.named_modules(model, named):
        if isinstance(module, TwoLayerReLU):
            hooks.check_own_forward(module, "prune_on_data")
            checks.check_power_one(
                module.power,
                "prune_on_data",
                "it ranks neurons by plain ReLU activations; use prune",
            )
            if not all(w is None or isinstance(w, nn.Parameter) for w in module.weights):
                raise TypeError(
                    "prune_on_data cannot narrow weights that a mask or a hook computes; make them "
                    "parameters first, as torch.nn.utils.prune.remove does"
                )
            sites[prefix[:-1]] = _Site(module, module)
        names = names or mark_of(module).named
        for block in finding.blocks_of(module, names):
            if reason := block.why_not_plain() or _why_shared(block, names):
                reasons.append(f"{prefix}{block.names[0]}: {reason}")
                if not block.why_no_relu():
                    left.append(reasons[-1])
            else:
                sites[prefix + block.names[0]] = _Site(block.parts[0], block.parts[-1])
    if not sites:
        hint = reasons[0] if reasons else "if it has one that fuse cannot find, name it in blocks="
        raise ValueError(f"the model has no block to prune; {hint}")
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
            raise ValueError(
                f"{name}'s weights are tied to others, which pruning would break; untie them first"
            )
    if left:
        warnings.warn(f"prune_on_data left some blocks whole. {'; '.join(left)}", stacklevel=3)
    return sites


def _why_shared(block: Block, named: tuple[str, ...] | None) -> str | None:
    """Return a reason if the owner also uses one of the block's Linears elsewhere."""
    if named or finding.has_known_code(type(block.owner)) or block.skip_reason:
        return None
    rewrite, ends = finding.rewrite_of(block.owner), {block.names[0], block.names[-1]}
    others = [names for names in rewrite.blocks if names != block.names]
    used = ends & set(rewrite.function.__code__.co_names).union(*others)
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
            _call(model, batch)


def _call(model: nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
        return
    try:
        model(batch)
    except TypeError as error:
        if isinstance(batch, Tensor):
            raise
        raise TypeError(
            f"batches holds a {type(batch).__name__}, which the model does not take; pass the "
            "inputs alone, as in `[x for x, _ in batches]`"
        ) from error


def _record_widths(model: nn.Module) -> None:
    """Write the new widths into Hugging Face configurations, so that saved models load."""
    for module in filter(padding.is_pretrained, model.modules()):
        for kind, setting in WIDTH_SETTINGS.items():
            owners = [
                owner for owner in module.modules() if finding.known_class(type(owner)) == kind
            ]
            widths = {getattr(owner, finding.KNOWN[kind][0]).out_features for owner in owners}
            if len(widths) == 1 and hasattr(module.config, setting):
                setattr(module.config, setting, widths.pop())
