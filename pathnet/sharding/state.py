"""A share's state dict, as `torch.distributed.checkpoint` must see it.

That takes plain tensors of one name to be the same on all ranks, and saves only one of them.
"""

import importlib.util
from collections import OrderedDict
from typing import Any, NoReturn

from torch import Tensor

from pathnet.layer import TwoLayerReLU

AXES = {"hidden_weight": 0, "hidden_bias": 0, "output_weight": 1}
"""The axis along which each parameter lists its neurons."""


def set_place(share: TwoLayerReLU, own: range, width: int) -> TwoLayerReLU:
    """It holds these neurons of a layer of this width."""
    share.is_share, vars(share)["_place"] = True, (own, width)
    if _describe not in share._state_dict_hooks.values():
        share.register_state_dict_post_hook(_describe)
    return share


def _describe(share: TwoLayerReLU, state: dict[str, Any], prefix: str, _: object) -> None:
    """The attributes are those of PyTorch's `CheckpointableTensor`."""
    own, width = vars(share)["_place"]
    for name, axis in AXES.items():
        if (tensor := state.get(prefix + name)) is None:
            continue
        if len(own) != share.width:
            refuse(tensor, "this share's width has changed, so its place in the layer is unknown")
        elif not _has_protocol():
            refuse(tensor, "this version of torch cannot place a share in the whole layer")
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
    """`torch.distributed.checkpoint` will not save this tensor. `torch.save` still does."""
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
