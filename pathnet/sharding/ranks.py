"""Sharding a layer's neurons over the ranks of a torch.distributed group.

The output and the norm are sums over neurons, and a neuron's gradient needs only the batch and the
output's gradient. So ranks that see the same batch exchange nothing but those sums.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pathnet import hooks
from pathnet.dispatch import inspection
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.sharding.state import set_place


def ranges_of(widths: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)])]


def overlap(held: range, wanted: range) -> tuple[int, int]:
    """Where the wanted neurons begin among the held ones, and how many they are."""
    first, end = max(held.start, wanted.start), min(held.stop, wanted.stop)
    return (first - held.start, end - first) if end > first else (0, 0)


class Ranks:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is a {type(group).__name__}; expected a process group")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def even(self, width: int) -> list[range]:
        return ranges_of([(width + self.size - 1 - rank) // self.size for rank in range(self.size)])

    def sum_(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def from_each(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with torch.device("cpu"):
            dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, values: dict[str, Any]) -> None:
        """Every rank raises unless all have the same."""
        first, *others = self.from_each(values)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if first[name] != theirs.get(name)):
                raise ValueError(
                    f"the ranks differ in {name}: {first[name]!r} on rank 0, and "
                    f"{theirs.get(name)!r} on rank {rank}"
                )

    def exchange(self, tensor: Tensor, axis: int, held: list[range], wanted: list[range]) -> Tensor:
        """Each rank holds one range of neurons along `axis`, and gets the one that it wants."""
        rows = tensor.movedim(axis, 0)
        sent = [overlap(held[self.rank], theirs) for theirs in wanted]
        counts = [overlap(theirs, wanted[self.rank])[1] for theirs in held]
        outgoing = torch.cat([rows.narrow(0, *part) for part in sent])
        incoming = rows.new_empty(sum(counts), *rows.shape[1:])
        dist.all_to_all_single(incoming, outgoing, counts, [count for _, count in sent], self.group)
        return incoming.movedim(0, axis).contiguous()

    def add_up(
        self, y: Tensor, norm: Tensor, batch: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor]:
        """The whole layer's output and norm. One more number shows whether a `batch` is shared."""
        parts = [y.flatten().to(norm.dtype), norm.view(1)]
        if batch:
            mark = _mark(batch, 2**24 // self.size).to(norm.dtype).view(1)
            parts.append(mark * (self.size - 1 if self.rank == 0 else -1))
        message = self.sum_(torch.cat(parts))
        if batch and message[-1]:
            raise ValueError("the ranks differ in their batch; each must pass the same")
        return message[: y.numel()].view(y.shape).to(y.dtype), message[y.numel()].clone()


def _mark(tensors: Sequence[Tensor], limit: int) -> Tensor:
    """A hash of their bits, under `limit`, which the order of their rows changes too."""
    total = tensors[0].new_zeros((), dtype=torch.int64)
    for tensor in tensors:
        words = tensor.contiguous().view(torch.int16 if tensor.element_size() > 1 else torch.int8)
        rows = words.view(len(words) if words.dim() else 1, -1).sum(1)
        total = total * 31 + (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()
    return total % (limit - 1 | 1)


def shard(layer: TwoLayerReLU, group: "dist.ProcessGroup", *, device: Any = None) -> TwoLayerReLU:
    """This rank's share of a layer's neurons, for `fit` or a fused optimiser with this `group`.

    The shares' outputs and norms add up to the whole layer's; rank 0 has the output bias. Of a
    layer on the meta device, each rank draws only its own share, so it is never whole anywhere.

    Args:
        device: for the share. The default is the layer's, and the CPU in place of meta.
    """
    ranks, weights = Ranks(group), hooks.weights_that_run(layer, "shard")
    ranks.agree(
        {"the layer": repr(layer), "its being on the meta device": weights.hidden_weight.is_meta}
    )
    if layer.width < ranks.size:
        raise ValueError(f"a layer of width {layer.width} cannot be shared by {ranks.size} ranks")
    own = ranks.even(layer.width)[ranks.rank]
    part = slice(own.start, own.stop)
    bias = None if weights.hidden_bias is None else weights.hidden_bias[part]
    views = Weights(
        weights.hidden_weight[part],
        bias,
        weights.output_weight[:, part],
        None if ranks.rank else weights.output_bias,
    )
    if not weights.hidden_weight.is_meta:
        copies = views.map(lambda w: w.detach().to(device, copy=True).contiguous())
        share = inspection.with_weights(layer, copies)
    else:
        share = inspection.with_weights(
            layer, views.map(lambda w: torch.empty(w.shape, dtype=w.dtype, device=device or "cpu"))
        )
        seed = ranks.from_each(int(torch.randint(2**31, (), device="cpu")))[0]
        share.reset_parameters(
            torch.Generator(share.hidden_weight.device).manual_seed(seed + ranks.rank)
        )
        share.output_weight.data *= math.sqrt(len(own) / layer.width)
    return set_place(share, own, layer.width)
