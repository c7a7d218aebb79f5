"""Finding the rows of a block's input that are padding, from the masks given to the model."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pathnet.modules.blocks import class_name
from pathnet.modules.finding import TORCH_LAYERS


def is_pretrained(module: nn.Module) -> bool:
    """Return whether the module is a Hugging Face `PreTrainedModel`."""
    return "transformers.PreTrainedModel" in map(class_name, type(module).__mro__)


class Masks:
    """The arguments of the transformer calls in progress, recorded until `stack` closes."""

    def __init__(self, model: nn.Module, stack: ExitStack) -> None:
        self._calls: list[tuple[Any, dict[str, Any]]] = []
        for module in model.modules():
            if isinstance(module, TORCH_LAYERS) or is_pretrained(module):
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))

    def _enter(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        named = inspect.signature(module.forward).bind_partial(*arguments).arguments
        self._calls.append((module, named | keywords))

    def _leave(self, *_: Any) -> None:
        self._calls.pop()

    def real_rows(self, hidden: Tensor) -> Tensor:
        """Return the activations as (rows, width), without the padding."""
        if hidden.is_nested:  # PyTorch has taken it out
            return torch.cat(hidden.unbind())
        rows, real = hidden.reshape(-1, hidden.shape[-1]), self._mask()
        if real is None or hidden.shape[:-1] not in (real.shape, (real.numel(),)):
            return rows
        return rows[real.flatten().to(rows.device)]

    def _mask(self) -> Tensor | None:
        """Return True at each position of the innermost call that is not padding."""
        if not self._calls:
            return None
        module, given = self._calls[-1]
        if isinstance(module, TORCH_LAYERS):
            mask = given.get("src_key_padding_mask", given.get("tgt_key_padding_mask"))
            if mask is None:
                return None
            real = ~mask if mask.dtype == torch.bool else mask > -1e4  # it is added to the scores
            return real if module.self_attn.batch_first else real.t()
        if (mask := given.get("attention_mask")) is not None:
            return mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None
        labels = self._calls[-2][1].get("labels") if len(self._calls) > 1 else None
        if labels is None or labels.dim() != 2 or not getattr(module, "is_decoder", False):
            return None
        return (labels != -100).flip(1).cumsum(1).flip(1) > 0  # up to the last one that counts
