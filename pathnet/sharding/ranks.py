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
from pathnet.dispatch import seeds
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.sharding.state import set_place


def ranges_of(widths: Sequence[int]) -> list[range]:
    """Return each rank's range of neurons, from the shards' widths."""
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)])]


def overlap(held: range, needed: range) -> tuple[int, int]:
    """Return where the needed neurons begin among the held ones, and how many they are."""
    first, end = max(held.start, needed.start), min(held.stop, needed.stop)
    return (first - held.start, end - first) if end > first else (0, 0)


class Ranks:
    """The collectives that sharding needs. Every rank must call each at the same time."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group is a {type(group).__name__}; pass a process group, such as "
                "torch.distributed.group.WORLD"
            )
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def even(self, width: int) -> list[range]:
        """Return each rank's range of neurons, in an even split."""
        return ranges_of([(width + self.size - 1 - rank) // self.size for rank in range(self.size)])

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def from_each(self, value: Any) -> list[Any]:
        """Return every rank's value, in the order of the ranks."""
        values: list[Any] = [None] * self.size
        with torch.device("cpu"):
            dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, values: dict[str, Any]) -> None:
        """Raise on every rank, unless all pass the same values."""
        first, *others = self.from_each(values)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if first[name] != theirs.get(name)):
                raise ValueError(
                    f"the ranks differ in {name}: {first[name]!r} on rank 0, and "
                    f"{theirs.get(name)!r} on rank {rank}; each must pass the same"
                )

    def exchange(self, tensor: Tensor, axis: int, held: list[range], needed: list[range]) -> Tensor:
        """Move neurons along `axis`, from the ranges that the ranks hold to those they need."""
        rows = tensor.movedim(axis, 0)
        sent = [overlap(held[self.rank], theirs) for theirs in needed]
        counts = [overlap(theirs, needed[self.rank])[1] for theirs in held]
        outgoing = torch.cat([rows.narrow(0, *part) for part in sent])
        incoming = rows.new_empty(sum(counts), *rows.shape[1:])
        dist.all_to_all_single(incoming, outgoing, counts, [count for _, count in sent], self.group)
        return incoming.movedim(0, axis).contiguous()

    def add_up(
        self, y: Tensor, norm: Tensor, batch: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor]:
        """Return the whole layer's output and norm. Raise if the ranks differ in `batch`."""
        parts = [y.flatten().to(norm.dtype), norm.view(1)]
        if batch:
            # The hashes are weighted so that equal ones sum to exactly zero.
            mark = _hash(batch, 2**24 // self.size).to(norm.dtype).view(1)
            parts.append(mark * (self.size - 1 if self.rank == 0 else -1))
        message = self.sum_(torch.cat(parts))
        if batch and message[-1]:
            raise ValueError("the ranks differ in their batch; each must pass the same")
        return message[: y.numel()].view(y.shape).to(y.dtype), message[y.numel()].clone()


def _hash(tensors: Sequence[Tensor], limit: int) -> Tensor:
    """Return a hash under `limit` of the tensors' bits, which depends on the order of rows."""
    total = tensors[0].new_zeros((), dtype=torch.int64)
    for tensor in tensors:
        words = tensor.contiguous().view(torch.int16 if tensor.element_size() > 1 else torch.int8)
        rows = words.view(len(words) if words.dim() else 1, -1).sum(1)
        total = total * 31 + (rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()
    return total % (limit - 1 | 1)


def shard(layer: TwoLayerReLU, group: "dist.ProcessGroup", *, device: Any = None) -> TwoLayerReLU:
    """Return this rank's shard of a layer's neurons, for `fit` or a fused optimiser with `group=`.

    Every rank calls it with the same layer. The shards' outputs and norms add up to the whole
    layer's, and rank 0 has the output bias. Forward hooks are left behind, with a warning.

    Args:
        layer: the whole layer. If it is on the meta device, each rank draws only its own neurons,
            so the layer is never whole anywhere.
        group: the `torch.distributed` process group whose ranks hold the shards.
        device: where the shard goes. The default is the layer's device, or the CPU for meta.

    Returns:
        A layer of about width / ranks neurons, which shares no memory with the original.

    Raises:
        TypeError: if `group` is no process group, or the layer has a forward of its own.
        ValueError: if the ranks' layers differ in shape or settings, or have too few neurons.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> shard(TwoLayerReLU(8, 100), dist.group.WORLD).width
    100
    >>> dist.destroy_process_group()
    """
    ranks, weights = Ranks(group), hooks.stored_weights(layer, "shard")
    is_meta = weights.hidden_weight.is_meta
    ranks.agree({"the layer": repr(layer), "whether it is on the meta device": is_meta})
    if layer.width < ranks.size:
        raise ValueError(
            f"a layer of width {layer.width} cannot be sharded over {ranks.size} ranks; "
            "use a wider layer or fewer ranks"
        )
    own = ranks.even(layer.width)[ranks.rank]
    part = slice(own.start, own.stop)
    views = Weights(
        weights.hidden_weight[part],
        None if weights.hidden_bias is None else weights.hidden_bias[part],
        weights.output_weight[:, part],
        None if ranks.rank else weights.output_bias,
    )
    if is_meta:
        tensors = views.map(lambda w: torch.empty(w.shape, dtype=w.dtype, device=device or "cpu"))
    else:
        tensors = views.map(lambda w: w.detach().to(device, copy=True).contiguous())
    result = hooks.copy_with(layer, tensors, "shard")
    if is_meta:
        seed = ranks.from_each(seeds.drawn())[0] + ranks.rank
        result.reset_parameters(torch.Generator(result.hidden_weight.device).manual_seed(seed))
        result.output_weight.data *= math.sqrt(len(own) / layer.width)  # the whole layer's fan-in
    return set_place(result, own, layer.width)
