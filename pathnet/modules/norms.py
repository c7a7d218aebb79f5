"""The sum of the path norms of a model's layers and blocks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import checks, inspection
from pathnet.functional import NormName
from pathnet.layer import TwoLayerReLU
from pathnet.modules import blocks, finding
from pathnet.modules.adapters import mark_of
from pathnet.modules.blocks import Block


def total_path_norm(model: nn.Module) -> Tensor:
    """Return the sum of the path norms of a model's `TwoLayerReLU` layers and its blocks.

    The blocks are those in whatever was given to `fuse`, whether or not it could fuse them. In a
    model with no layer and no such block, they are all that `fuse` would find. Each counts once,
    with the weights that a call would use, after masks, parametrizations, LoRA and offloading.
    Linears that are in no block do not count; the report of `fuse` names them. For the path norm of
    the whole network, see `network_path_norm`.

    Args:
        model: any module that holds layers or blocks. It is not called.

    Returns:
        A differentiable scalar, in float32 or wider.

    Raises:
        TypeError: if a block's weights cannot be read, as with quantisation or an unknown adapter,
            or if a subclass of the layer has its own `forward` but no `path_norm`.
        ValueError: if the model has no layer and no block.

    Example:
        >>> model = nn.Sequential(TwoLayerReLU(4, 50, 8), nn.Tanh(), TwoLayerReLU(8, 50))
        >>> loss = model(torch.rand(10, 4)).square().mean() + 1e-4 * total_path_norm(model)
    """
    blocks.check_model(model)
    if not (norms := _norms(model, "", None, set()) or _norms(model, "", "l1", set())):
        raise ValueError(
            "the model has no TwoLayerReLU and no block; the report of pathnet.fuse(model) says "
            "why, and how to name a block"
        )
    return torch.stack([norm.to(norms[0].device) for norm in norms]).sum()


def _norms(module: nn.Module, prefix: str, norm: NormName | None, seen: set[Any]) -> list[Tensor]:
    """Return the norms under a module. Blocks count only if `norm` or a mark gives their norm."""
    module = _in_use(module)
    if id(module) in seen:
        return []
    seen.add(id(module))
    norms = [_norm_of_layer(module)] if isinstance(module, TwoLayerReLU) else []
    if norm := mark_of(module).norm or norm:
        for block in finding.blocks_of(module, mark_of(module).named) + _wrapped_blocks(module):
            ends = id(block.parts[0]), id(block.parts[-1])
            if ends not in seen and not block.why_no_relu():
                seen.add(ends)
                norms.append(_norm_of_block(block, prefix, norm))
    for name, child in module._modules.items():
        if child is not None:
            norms += _norms(child, f"{prefix}{name}.", norm, seen)
    return norms


def _wrapped_blocks(module: nn.Module) -> list[Block]:
    """Return the blocks that `fuse` found in which an unknown module has replaced a Linear."""
    seen = [Block(module, names) for names in mark_of(module).blocks]
    return [block for block in seen if _is_unknown(block.parts[0]) or _is_unknown(block.parts[-1])]


def _is_unknown(part: object) -> bool:
    ordinary = type(part).__module__.startswith(("torch.nn.modules.", "pathnet."))
    is_other = ordinary and not isinstance(part, nn.Sequential)
    return part is not None and not is_other and blocks.role_of(part) is None


def _norm_of_layer(layer: TwoLayerReLU) -> Tensor:
    kind = type(layer)
    if kind.forward is not TwoLayerReLU.forward and kind.path_norm is TwoLayerReLU.path_norm:
        raise TypeError(
            f"{kind.__name__} has a forward of its own, so it needs a path_norm of its own; "
            "if the forward scales neither the weights, the input nor the output, define "
            "`def path_norm(self): return super().path_norm()`"
        )
    with _loaded(layer):
        return layer.path_norm()


def _norm_of_block(block: Block, prefix: str, norm: NormName) -> Tensor:
    hidden_weight, hidden_bias = _weights(block.parts[0], prefix + block.names[0])
    output_weight = _weights(block.parts[-1], prefix + block.names[-1])[0].to(hidden_weight.device)
    return functional.path_norm(hidden_weight, hidden_bias, output_weight, norm=norm)


def _weights(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias that a call would use."""
    module, refusal = _in_use(module), f"total_path_norm cannot read the weights of {name}"
    own = module.__dict__.get("_old_forward" if "_hf_hook" in module.__dict__ else "forward")
    if own is not None and own != type(module).forward.__get__(module):
        raise TypeError(f"{refusal}: its forward was replaced; remove that patch")
    if type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear":
        return _with_lora(module, name)
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        raise TypeError(
            f"{refusal}: it is a {blocks.full_name(type(module))}, and no plain Linear; "
            "merge or remove its adapter or quantisation, or pass a part of the model without it"
        )
    with _loaded(module):
        try:
            inspection.refresh_weights(module, ("weight", "bias"))
        except TypeError:
            raise TypeError(
                f"{refusal}: an unknown hook sets them in each call; use a parametrization"
            ) from None
        weight, bias = module.weight, module.bias
    if weight.is_meta or weight.dtype not in checks.FLOAT_DTYPES:
        raise TypeError(
            f"{refusal}: they are {weight.dtype}, on the device {weight.device}; load them as "
            "floating-point tensors"
        )
    return weight, bias


def _with_lora(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Return the weight and bias with the active adapters merged in. Dropout counts as absent."""
    weight, bias = _weights(module.base_layer, f"{name}.base_layer")
    if module.disable_adapters:  # the next call would take the merged ones out
        adapters, sign = module.merged_adapters, -1
    else:
        adapters, sign = (() if module.merged else module.active_adapters), 1
    for adapter in [adapter for adapter in adapters if adapter in module.lora_A]:
        if adapter in module.lora_variant:
            variant = type(module.lora_variant[adapter]).__name__
            raise TypeError(
                f"total_path_norm cannot read the weights of {name}: it has {variant}; use plain "
                "LoRA, or merge the adapter and unload it"
            )
        down, _ = _weights(module.lora_A[adapter], f"{name}.lora_A")
        up, shift = _weights(module.lora_B[adapter], f"{name}.lora_B")
        scale = sign * module.scaling[adapter]
        with torch.autocast(weight.device.type, enabled=False):
            weight = weight + scale * (up @ down)
        if shift is not None:
            bias = scale * shift + (0 if bias is None else bias)
    return weight, bias


def _in_use(module: Any) -> Any:
    """Return the module, or the copy of it that runs if PEFT keeps several."""
    if blocks.class_name(type(module)) != "peft.ModulesToSaveWrapper":
        return module
    active, copies = module.active_adapters, module.modules_to_save
    if module.disable_adapters or not active or any(name not in copies for name in active):
        return module.original_module
    return copies[active[0]]


def _loaded(module: nn.Module) -> AbstractContextManager[Any]:
    """Return a context that loads the weights that Accelerate has offloaded."""
    if "_hf_hook" not in module.__dict__:
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)
