"""A shard's state dict, as `torch.distributed.checkpoint` must see it.

That package assumes that plain tensors of one name are the same on all ranks, and saves only one.
Pickled shards name `_describe` and hold `_place`, so those names must stay.
"""

import importlib.util
from collections import OrderedDict
from typing import Any, NoReturn

from torch import Tensor

from pathnet.layer import TwoLayerReLU

AXES = {"hidden_weight": 0, "hidden_bias": 0, "output_weight": 1}
"""The axis along which each parameter lists its neurons."""


def set_place(shard: TwoLayerReLU, own: range, width: int) -> TwoLayerReLU:
    """Mark a layer as the shard that holds these neurons of a layer of this width."""
    shard.is_share, vars(shard)["_place"] = True, (own, width)
    if _describe not in shard._state_dict_hooks.values():
        shard.register_state_dict_post_hook(_describe)
    return shard


def _describe(shard: TwoLayerReLU, state: dict[str, Any], prefix: str, _: object) -> None:
    """Give each tensor its place, in the attributes of PyTorch's `CheckpointableTensor`."""
    own, width = vars(shard)["_place"]
    for name, axis in AXES.items():
        if (tensor := state.get(prefix + name)) is None:
            continue
        if len(own) != shard.width:
            refuse(tensor, "this shard's width has changed, so its place in the layer is unknown")
        elif not _has_protocol():
            refuse(tensor, "this version of torch cannot place a shard in the whole layer")
        else:
            shape, start = list(tensor.shape), [0] * tensor.dim()
            shape[axis], start[axis] = width, own.start
            vars(tensor).update(
                global_shape=tuple(shape),
                global_offsets=(tuple(start),),
                local_offsets=((0,) * tensor.dim(),),
                local_sizes=(tuple(tensor.shape),),
            )


def _has_protocol() -> bool:
    return importlib.util.find_spec("torch.distributed.checkpoint.protocol") is not None


def refuse(tensor: Tensor, reason: str) -> Tensor:
    """Make `torch.distributed.checkpoint` refuse this tensor. `torch.save` still saves it."""
    vars(tensor)["__create_write_items__"] = _Refusal(reason)
    return tensor


class _Refusal:
    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, name: str, _: object) -> NoReturn:
        raise ValueError(
            f"torch.distributed.checkpoint would keep only one rank's {name}: {self.reason}; "
            "use fit's checkpoint=, or torch.save on each rank"
        )

    def __deepcopy__(self, _: object) -> "_Refusal":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # which `weights_only=True` admits
