"""The layer and its path norm as functions. Arguments are checked here, once."""

import torch
from torch import Tensor

from pathnet import autograd, checks, ops
from pathnet.kernels import dispatch, reference
from pathnet.kernels.contract import Weights

__all__ = ["path_norm", "two_layer_relu"]


def two_layer_relu(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    output_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Linear-ReLU-Linear and its path norm, in one pass over the weights.

    Args:
        x: (..., in_features).
        hidden_weight: (width, in_features).
        hidden_bias: (width,), or None.
        output_weight: (out_features, width).
        output_bias: (out_features,), or None. It is no part of the norm.

    Returns:
        The (..., out_features) output and the scalar norm. Both are differentiable.

    >>> y, norm = two_layer_relu(x, hidden_weight, hidden_bias, output_weight)
    >>> (F.mse_loss(y, target) + 1e-3 * norm).backward()
    """
    y, norm = evaluate(x, Weights(hidden_weight, hidden_bias, output_weight, output_bias), True)
    assert norm is not None
    return y, norm


def path_norm(hidden_weight: Tensor, hidden_bias: Tensor | None, output_weight: Tensor) -> Tensor:
    """Σₖ ‖aₖ‖₁ (‖bₖ‖₁ + |cₖ|) over the neurons, as a differentiable scalar in float32 or wider.

    The shapes are those of `two_layer_relu`. With sharded weights, every rank must call this, and
    each gets the whole norm.

    >>> path_norm(torch.tensor([[1.0, -2.0]]), torch.tensor([0.5]), torch.tensor([[-2.0]]))
    tensor(7.)
    """
    weights = Weights(hidden_weight, hidden_bias, output_weight, None)
    checks.check_weights(weights, mixed_dtypes=True)
    weights = Weights._make(map(_gathered, weights))
    if _needs_formula(weights.hidden_weight, weights):
        return reference.path_norm(weights)
    if torch.compiler.is_compiling():
        return ops.path_norm(*weights[:3], dispatch.forced.name)
    backend = dispatch.for_weights(weights, dispatch.forced.name)
    if backend.name == "reference":
        return reference.path_norm(weights)
    weights = checks.dense_weights(weights)
    if _needs_gradients(*weights):
        return autograd.PathNorm.apply(backend, *weights)
    return backend.neurons.path_norm(weights)


def evaluate(x: Tensor, weights: Weights, with_norm: bool) -> tuple[Tensor, Tensor | None]:
    """`two_layer_relu`, with the norm only if it is asked for."""
    if isinstance(x, torch.fx.Proxy):
        return reference.output(x, weights), reference.path_norm(weights) if with_norm else None
    compute_dtype = checks.autocast_dtype(x) if isinstance(x, Tensor) else None
    checks.check_weights(weights, mixed_dtypes=compute_dtype is not None)
    checks.check_input(x, weights, mixed_dtypes=compute_dtype is not None)
    if _needs_formula(x, weights):
        return reference.output(x, weights), path_norm(*weights[:3]) if with_norm else None

    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if compute_dtype is not None:
        rows = rows.to(compute_dtype)
    training = _needs_gradients(x, *weights)
    if torch.compiler.is_compiling():
        y, norm, _ = ops.layer(rows, *weights, with_norm, training, dispatch.forced.name)
    else:
        checks.check_rows(rows.shape[0])
        backend = dispatch.for_batch(rows, weights, with_norm, training)
        if backend is None:
            return reference.output(x, weights), reference.path_norm(weights) if with_norm else None
        rows, weights = checks.dense(rows), checks.dense_weights(weights)
        if training:
            y, norm = autograd.Layer.apply(backend, with_norm, rows, *weights)
        else:
            y, norm = backend.layer.forward(rows, weights, None, with_norm)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1), norm if with_norm else None


def _needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _needs_formula(x: Tensor, weights: Weights) -> bool:
    """Whether PyTorch must see each operation, or there is no work for a kernel."""
    if torch.compiler.is_exporting() or not checks.are_plain(x, *weights) or x.is_nested:
        return True
    if x.numel() == 0 or weights.output_weight.numel() == 0:
        return True
    if torch.compiler.is_compiling():
        if dispatch.forced.name is not None:
            return dispatch.forced.name == "reference"
        return (
            torch._C._are_functorch_transforms_active()
            or x.dtype not in dispatch.KERNEL_DTYPES
            or x.device.type not in dispatch.DEFAULTS
        )
    return checks.is_transformed()


def _gathered(weight: Tensor | None) -> Tensor | None:
    """A DTensor made whole. Its gradient then comes back sharded as FSDP expects."""
    return weight.full_tensor() if weight is not None and hasattr(weight, "full_tensor") else weight
