"""Adam on loss + penalty · path norm, applied inside the backward kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet import checks
from pathnet.kernels import dispatch, products
from pathnet.kernels.contract import AdamStep, Moments, Weights
from pathnet.layer import TwoLayerReLU
from pathnet.training import losses
from pathnet.training.graph import Replayer
from pathnet.training.inplace import writable_weights, write_back
from pathnet.training.losses import LossFunction

Batch = tuple[Tensor, Tensor, str | LossFunction, Tensor | None]


class FusedAdam(torch.optim.Optimizer):
    """Adam for one `TwoLayerReLU`, on loss + penalty · max(path norm − allowance, 0).

    Each step matches `torch.optim.Adam` to rounding, and the two read each other's moments.

    Args:
        layer: float32 or float64. For 16-bit products, call `train_step` under autocast.
        lr, betas, eps: as in `torch.optim.Adam`.
        penalty: the multiplier of the path norm.
        allowance: the norm up to which there is no penalty.
        graph: on a GPU, replay each step as a CUDA graph. The loss must then depend on nothing
            but its arguments, and must not synchronise.

    >>> optimizer = FusedAdam(layer, lr=1e-3, penalty=1e-3)
    >>> loss = optimizer.train_step(x, target)
    """

    def __init__(
        self,
        layer: TwoLayerReLU,
        lr: float = 1e-3,
        penalty: float = 0.0,
        *,
        allowance: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        graph: bool = False,
    ) -> None:
        settings = {
            "lr": lr,
            "penalty": penalty,
            "allowance": allowance,
            "betas": betas,
            "eps": eps,
        }
        _check_settings(settings)
        super().__init__([w for w in _trainable_weights(layer) if w is not None], settings)
        self.layer, self.graph = layer, graph
        self._forget_device_state()

    def _forget_device_state(self) -> None:
        self._replayer = Replayer()
        self._lr, self._lr_value = torch.empty(0), -1.0

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "layer": self.layer, "graph": self.graph}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also the last part of `load_state_dict`, perhaps with a state of torch.optim.Adam's."""
        for name in ("weight_decay", "amsgrad", "maximize"):
            if any(group.get(name) for group in state["param_groups"]):
                raise ValueError(
                    f"this state is of an optimiser with {name}, which FusedAdam lacks"
                )
        super().__setstate__(state)
        for name, default in self.defaults.items():
            self.param_groups[0].setdefault(name, default)
        for parameter, entry in self.state.items():
            for name, tensor in entry.items():
                dtype = torch.float32 if name == "step" else parameter.dtype
                entry[name] = tensor.to(parameter.device, dtype, copy=True).contiguous()
        self._forget_device_state()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("FusedAdam trains one layer; give other parameters another optimiser")
        super().add_param_group(param_group)

    def train_step(
        self,
        x: Tensor,
        target: Tensor,
        loss_fn: str | LossFunction = F.mse_loss,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """Run the forward, the backward and the update. No weight gradient is stored.

        If x, the loss, its gradient or the norm is not finite, nothing changes.

        Args:
            x: (..., in_features).
            target: the output's shape, or (...) with one output or with class indices.
            loss_fn: `loss_fn(output, target)`, or a name that `fit` takes.
            sample_weight: (n,) multipliers of the samples' losses, for x of shape (n, in_features).

        Returns:
            The data loss before the update, without the penalty.
        """
        return self.step(batch=(x, target, loss_fn, sample_weight))

    def step(self, closure: Callable[[], Any] | None = None, *, batch: Batch | None = None) -> Any:
        """Step on each parameter's `.grad`, with the penalty added; `train_step` passes a batch."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        weights = _trainable_weights(self.layer)
        with torch.no_grad():
            written = checks.dense_weights(weights)
            if batch is None:
                self._step_on_gradients(weights, written)
            else:
                loss = self._step_on_batch(weights, written, *batch)
            write_back(weights, written)
        return loss

    def _step_on_gradients(self, weights: Weights, dense: Weights) -> None:
        gradients = [
            None
            if w is None or w.grad is None
            else w.grad.clone(memory_format=torch.contiguous_format)
            for w in weights
        ]
        step = self._describe_step(weights, [g is not None for g in gradients])
        neurons = dispatch.for_weights(dense, dispatch.forced.name).neurons
        norm = neurons.path_norm(dense)
        neurons.path_norm_backward(dense, products.penalty_slope(norm, step), gradients, True)
        products.apply_adam(
            dense, gradients, step, [norm, *(g for g in gradients if g is not None)]
        )

    def _step_on_batch(
        self,
        weights: Weights,
        dense: Weights,
        x: Tensor,
        target: Tensor,
        loss_fn: str | LossFunction,
        sample_weight: Tensor | None,
    ) -> Tensor:
        compute_dtype = checks.autocast_dtype(x) if isinstance(x, Tensor) else None
        checks.check_input(x, weights, mixed_dtypes=compute_dtype is not None)
        if not checks.are_plain(x, target) or x.numel() == 0:
            raise ValueError("train_step needs x and target as dense tensors of one sample or more")
        if sample_weight is not None and (x.dim() != 2 or sample_weight.shape != x.shape[:1]):
            raise ValueError(
                f"sample_weight has shape {tuple(sample_weight.shape)} and x {tuple(x.shape)}; "
                "expected (n,) and (n, in_features)"
            )
        loss_function, dtype = losses.resolve(loss_fn), weights.hidden_weight.dtype
        shape = x.shape[:-1] + weights.output_weight.shape[:1]
        target = losses.match_target(target, shape, dtype, loss_function)
        x = checks.dense(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
        x = x if compute_dtype is None else x.to(compute_dtype)
        checks.check_rows(x.shape[0])
        backend = dispatch.for_batch(x, dense, True, True) or dispatch.for_any_batch(
            x, dense, dispatch.forced.name
        )
        step = self._describe_step(weights, [w is not None and w.requires_grad for w in weights])

        def run(x: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> Tensor:
            saved = backend.layer.empty_saved(x, x.shape[0], dense)
            y, norm = backend.layer.forward(x, dense, saved, True)
            assert norm is not None
            output = y if y.shape == shape and y.dtype == dtype else y.view(shape).to(dtype)
            loss, grad_y = losses.value_and_gradient(loss_function, output, target, sample_weight)
            grad_y = checks.dense(grad_y if output is y else grad_y.reshape(y.shape).to(y.dtype))
            backend.layer.adam_step(x, dense, saved, grad_y, loss, norm, step)
            return loss

        if not (self.graph and x.is_cuda) or torch.cuda.is_current_stream_capturing():
            return run(x, target, sample_weight)
        tensors = [*dense, step.lr, *(t for moments in step.moments if moments for t in moments)]
        addresses = tuple(t.data_ptr() for t in tensors if t is not None)
        key = addresses, step[2:], backend, loss_function, torch.backends.cuda.matmul.fp32_precision
        return self._replayer(key, run, [t for t in (x, target, sample_weight) if t is not None])

    def _describe_step(self, weights: Weights, updated: list[bool]) -> AdamStep:
        group, device = self.param_groups[0], weights.hidden_weight.device
        _check_settings(group)
        if list(map(id, group["params"])) != [id(w) for w in weights if w is not None]:
            raise RuntimeError("the layer's parameters were replaced; build a new FusedAdam")
        lr = float(group["lr"])
        if self._lr.dim() or self._lr.device != device:
            dtype = torch.float64 if device.type == "cpu" else torch.float32
            self._lr = torch.full((), lr, dtype=dtype, device=device)
        elif lr != self._lr_value:
            self._lr.fill_(lr)
        self._lr_value = lr
        moments = [
            self._moments(w) if update and w is not None else None
            for w, update in zip(weights, updated, strict=True)
        ]
        beta1, beta2 = group["betas"]
        return AdamStep(
            moments, self._lr, (beta1, beta2), group["eps"], group["penalty"], group["allowance"]
        )

    def _moments(self, parameter: Tensor) -> Moments:
        state = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"] = parameter.new_zeros(parameter.shape)
            state["exp_avg_sq"] = parameter.new_zeros(parameter.shape)
        moments = Moments(state["step"], state["exp_avg"], state["exp_avg_sq"])
        shape, dtype, device = parameter.shape, parameter.dtype, parameter.device
        for tensor, expected in zip(
            moments, (((), torch.float32), (shape, dtype), (shape, dtype)), strict=True
        ):
            if (
                (tensor.shape, tensor.dtype) != expected
                or tensor.device != device
                or not tensor.is_contiguous()
            ):
                raise ValueError(
                    f"the optimiser's state, {tuple(tensor.shape)} of {tensor.dtype} on "
                    f"{tensor.device}, does not fit {tuple(shape)} of {dtype} on {device}"
                )
        return moments


def _trainable_weights(layer: TwoLayerReLU) -> Weights:
    weights = writable_weights(layer, "FusedAdam")
    if weights.hidden_weight.element_size() == 2:
        raise TypeError(
            f"FusedAdam's updates would vanish in {weights.hidden_weight.dtype} weights; keep the "
            "layer in float32 and call train_step under torch.autocast"
        )
    return weights


def _check_settings(settings: dict[str, Any]) -> None:
    for name in ("lr", "penalty", "allowance"):
        checks.check_nonnegative(name, settings[name])
    checks.check_positive("eps", settings["eps"])
    beta1, beta2 = settings["betas"]
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas is {settings['betas']}; expected two numbers in [0, 1)")
