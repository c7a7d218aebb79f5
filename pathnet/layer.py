"""The layer."""

import math
import typing
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import checks, inspection, planning
from pathnet.functional import NormName
from pathnet.kernels import backends, internals
from pathnet.kernels.contract import ORDERS, Plan, Weights, norm_dtype
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced

SEQUENTIAL_KEYS = dict(
    zip(("0.weight", "0.bias", "2.weight", "2.bias"), Weights._fields, strict=True)
)


class TwoLayerReLU(nn.Module):
    """Linear-ReLU-Linear on fused kernels, with its path norm.

    Args:
        in_features: the size of each input.
        width: the number of hidden neurons.
        out_features: the size of each output.
        bias: whether the hidden neurons have a bias.
        output_bias: whether the outputs have one. The paper's network has none.
        init_scale: the paper's κ. Weights start normal, with variance 2κ / fan-in.
        bias_scale: the deviation of the hidden biases, which start normal. The paper's are zero.
        generator: draws the initial weights. It may be on another device.
        norm: "l1" for the paper's path norm, or "l2" for the one that weight decay minimises.
        power: the activation is relu(z) to this power, from 1 to 4. Like `norm`, it is no part of
            the state dict.
        output_scale: a constant that multiplies the output, before the output bias is added.

    Attributes:
        hidden_weight: (width, in_features), as in `nn.Linear`.
        hidden_bias: (width,), or None.
        output_weight: (out_features, width).
        output_bias: (out_features,), or None.

    >>> layer = TwoLayerReLU(784, 10_000)
    >>> y, norm = layer(torch.rand(100, 784), return_path_norm=True)
    """

    hidden_weight: nn.Parameter
    hidden_bias: nn.Parameter | None
    output_weight: nn.Parameter
    output_bias: nn.Parameter | None
    norm: NormName = "l1"  # here too, for layers that were pickled without them
    bias_scale: float = 0.0
    power: int = 1
    output_scale: float = 1.0
    is_share = False  # of a layer that `shard` has spread over ranks
    gives_scores = False  # that decide at 0; `fit` sets it after the logistic or the hinge loss
    feature_units: list[float] | None = None  # an estimator sets them, for `plot_masses`

    def __init__(
        self,
        in_features: int,
        width: int,
        out_features: int = 1,
        *,
        bias: bool = True,
        output_bias: bool = False,
        init_scale: float = 1.0,
        bias_scale: float = 0.0,
        generator: torch.Generator | None = None,
        norm: NormName = "l1",
        power: int = 1,
        output_scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("in_features", in_features)
        checks.check_count("width", width)
        checks.check_count("out_features", out_features)
        checks.check_nonnegative("init_scale", init_scale)
        checks.check_nonnegative("bias_scale", bias_scale)
        checks.order_of(norm)
        if bias_scale and not bias:
            raise ValueError(f"bias_scale is {bias_scale}, but bias=False leaves no bias to draw")
        self.init_scale, self.bias_scale, self.norm = init_scale, bias_scale, norm
        self.power = checks.power_of(power)
        self.output_scale = checks.output_scale_of(output_scale)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.register_parameter("hidden_weight", parameter(width, in_features))
        self.register_parameter("hidden_bias", parameter(width) if bias else None)
        self.register_parameter("output_weight", parameter(out_features, width))
        self.register_parameter("output_bias", parameter(out_features) if output_bias else None)
        if not self.hidden_weight.is_meta:  # where drawing nothing would take a millisecond
            self.reset_parameters(*[generator] if generator else [])

    @property
    def in_features(self) -> int:
        return self.hidden_weight.shape[1]

    @property
    def width(self) -> int:
        return self.hidden_weight.shape[0]

    @property
    def out_features(self) -> int:
        return self.output_weight.shape[0]

    @property
    def weights(self) -> Weights:
        """The four parameters as a named tuple, with None for a bias that is absent."""
        own: dict[str, Any] = self._parameters  # a third of the time of four attributes
        if type(self) is TwoLayerReLU and tuple(own) == Weights._fields:
            return Weights._make(own.values())
        return Weights(self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias)

    @property
    def function_weights(self) -> Weights:
        """The weights of the function that the layer computes, with `output_scale` multiplied in.

        They are differentiable. At a scale of 1 they are the parameters themselves. At any other,
        16-bit weights are widened to float32, since the scaled ones could underflow.
        """
        if (scale := checks.output_scale_of(self.output_scale)) == 1:
            return self.weights
        weights = self.weights.map(lambda w: w.to(norm_dtype(w.dtype)))
        return weights._replace(output_weight=scale * weights.output_weight)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw the initial weights again."""
        scales = [math.sqrt(2 * self.init_scale / size) for size in (self.in_features, self.width)]
        draws = zip(self.weights, (scales[0], self.bias_scale, scales[1], 0), strict=True)
        with torch.no_grad():
            for weight, deviation in draws:
                if weight is None:
                    continue
                if not deviation and weight.dim() == 1:
                    weight.zero_()
                elif generator is None or generator.device == weight.device:
                    nn.init.normal_(weight, std=deviation, generator=generator)
                else:
                    drawn = torch.empty_like(weight, device=generator.device)
                    weight.copy_(drawn.normal_(std=deviation, generator=generator))

    @overload
    def forward(self, x: Tensor, return_path_norm: Literal[False] = False) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, return_path_norm: Literal[True]) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, return_path_norm: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Map (..., in_features) to (..., out_features); on request, give the path norm too."""
        with_norm = not isinstance(return_path_norm, torch.fx.Proxy) and bool(return_path_norm)
        order = checks.order_of(self.norm) if with_norm else 0
        y, norm = functional.evaluate(
            x, self.weights, order, 0.0, False, self.power, self.output_scale
        )
        return y if norm is None else (y, norm)

    def with_activity(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each neuron's activations summed over the samples, as (width,).

        Both are differentiable. It calls no module, so a layer with hooks is refused.

        >>> y, activity = TwoLayerReLU(8, 100, 8).with_activity(torch.rand(32, 8))
        >>> l1_penalty, dead = activity.sum() / 32, activity == 0
        """
        if inspection.has_hooks(self) or inspection.has_own_forward(self, TwoLayerReLU):
            raise TypeError("with_activity cannot follow a hook, or a subclass's own forward")
        y, activity = functional.evaluate(
            x, self.weights, 0, 0.0, True, self.power, self.output_scale
        )
        assert activity is not None
        return y, activity

    def path_norm(self) -> Tensor:
        """The norm that `layer(x, return_path_norm=True)` gives, at the cost of another pass.

        It is that of the weights which a call would use. What a hook does to the input or the
        output is no part of it.
        """
        if self._forward_pre_hooks:
            inspection.refresh_weights(self)
        return functional.norm_of(
            self.weights, checks.order_of(self.norm), self.power, self.output_scale
        )

    @classmethod
    def from_weights(
        cls,
        hidden_weight: Tensor,
        hidden_bias: Tensor | None,
        output_weight: Tensor,
        output_bias: Tensor | None = None,
        *,
        norm: NormName = "l1",
        power: int = 1,
        output_scale: float = 1.0,
    ) -> "TwoLayerReLU":
        """A layer that shares these tensors. A Parameter is kept as the same object."""
        weights = Weights(hidden_weight, hidden_bias, output_weight, output_bias)
        checks.check_weights(weights, mixed_dtypes=True)
        checks.order_of(norm)
        layer = cls(1, 1, device="meta")
        layer.norm, layer.power = norm, checks.power_of(power)
        layer.output_scale = checks.output_scale_of(output_scale)
        for name, weight in weights._asdict().items():
            keep = weight is None or isinstance(weight, nn.Parameter)
            layer.register_parameter(name, weight if keep else nn.Parameter(weight))
        return layer

    @classmethod
    def from_sequential(cls, sequential: nn.Sequential) -> "TwoLayerReLU":
        """The exact replacement for `nn.Sequential(Linear, ReLU, Linear)`.

        It shares the Sequential's parameters, so an optimiser built before still works, and it
        loads the Sequential's state dicts.
        """
        if not isinstance(sequential, nn.Sequential):
            raise TypeError(f"expected an nn.Sequential, not a {type(sequential).__name__}")
        if reason := why_not_fusable(list(sequential)) or inspection.why_not_replaceable(
            sequential, nn.Sequential
        ):
            raise ValueError(f"this Sequential cannot be replaced: {reason}")
        first, last = sequential[0], sequential[2]
        assert isinstance(first, nn.Linear)
        assert isinstance(last, nn.Linear)
        layer = cls.from_weights(first.weight, first.bias, last.weight, last.bias)
        return layer.train(sequential.training)

    def to_sequential(self) -> nn.Sequential:
        """`nn.Sequential(Linear, ReLU, Linear)` that shares this layer's parameters."""
        checks.check_power_one(self.power, "to_sequential", "nn.ReLU has no other")
        if self.output_scale != 1:
            raise ValueError(f"to_sequential needs output_scale=1, got {self.output_scale}")
        if reason := inspection.why_not_replaceable(self, TwoLayerReLU, *Weights._fields):
            raise ValueError(f"this layer cannot be replaced: {reason}")

        def linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
            module = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            module.register_parameter("weight", weight)
            module.register_parameter("bias", bias)
            return module

        hidden = linear(self.hidden_weight, self.hidden_bias)
        output = linear(self.output_weight, self.output_bias)
        return nn.Sequential(hidden, nn.ReLU(), output).train(self.training)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.power != 1:
            state["power"] = _StoredPower(self.power)
        if self.output_scale != 1:
            state["output_scale"] = _StoredScale(self.output_scale)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        rename_keys(state_dict, prefix, SEQUENTIAL_KEYS)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, width={self.width}, "
            f"out_features={self.out_features}, bias={self.hidden_bias is not None}, "
            f"output_bias={self.output_bias is not None}"
            + (f", norm={self.norm!r}" if self.norm != "l1" else "")
            + (f", power={self.power}" if self.power != 1 else "")
            + (f", output_scale={self.output_scale}" if self.output_scale != 1 else "")
        )


class _StoredPower(int):
    """It unpickles by a function that releases without powers lack, so they refuse the layer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return checks.power_of, (int(self),)


class _StoredScale(float):
    """Unpickles through a function that releases without scales lack, so they refuse the layer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return checks.output_scale_of, (float(self),)


def rename_keys(state_dict: dict[str, Any], prefix: str, names: dict[str, str]) -> None:
    for old, new in names.items():
        if prefix + old in state_dict and prefix + new not in state_dict:
            state_dict[prefix + new] = state_dict.pop(prefix + old)


def why_not_fusable(modules: Sequence[nn.Module | None]) -> str | None:
    """Why these modules cannot become one `TwoLayerReLU` with nothing lost."""
    kinds = [nn.Linear, nn.ReLU, nn.Linear]
    if [type(module) for module in modules] != kinds:
        return f"it holds {', '.join(type(m).__name__ for m in modules)}, not Linear, ReLU, Linear"
    first, middle, last = typing.cast(tuple[nn.Linear, nn.ReLU, nn.Linear], modules)
    for module in (first, middle, last):
        if reason := inspection.why_not_replaceable(module, type(module), "weight", "bias"):
            return reason
    weights = Weights(first.weight, first.bias, last.weight, last.bias)
    if not all(w is None or isinstance(w, nn.Parameter) for w in weights):
        return "a weight is no Parameter"
    try:
        checks.check_weights(weights, mixed_dtypes=True)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def plan_for(
    layer: nn.Module,
    x: Tensor,
    *,
    return_path_norm: bool = False,
    step: bool = False,
    compiled: bool = False,
) -> Plan:
    """What `layer(x, return_path_norm)` would run, here and now, and why.

    It heeds the grad mode, autocast, `use_backend`, `use_route` and what `tune` has measured.

    Args:
        layer: a `TwoLayerReLU`, a model that was given to `fuse`, or what `torch.compile` made of
            one. A model's plan is that of its first fused block, and x is that block's input.
        step: give the plan of `FusedAdam.train_step` instead.
        compiled: give the plan inside a compiled model. Not needed for a compiled layer, nor in a
            compiled function.

    >>> print(plan_for(TwoLayerReLU(784, 1000), torch.rand(100, 784)))
    mask route on cpu, default tiles: the default for this shape
    """
    layer, is_compiled = internals.uncompiled(layer)
    if not isinstance(layer, TwoLayerReLU):
        if (mark := getattr(layer, "_pathnet", None)) and not (return_path_norm or step):
            return mark.plan_for(layer, x, compiled or is_compiled or torch.compiler.is_compiling())
        kinds = "a TwoLayerReLU" if return_path_norm or step else "a TwoLayerReLU or a fused model"
        raise TypeError(f"plan_for takes {kinds}, not a {type(layer).__name__}")
    weights, order = layer.weights, ORDERS[layer.norm] if return_path_norm or step else 0
    power = checks.power_of(layer.power)
    if step:
        checks.check_call(x, weights)
        wanted = [False, *(w is not None and w.requires_grad for w in weights)]
        request = planning.request_for(x, weights, order, wanted, "adam", power, layer.output_scale)
        return plan.make(request, forced.choice)
    if compiled or is_compiled or torch.compiler.is_compiling():
        return Plan(*planning.traced_plan(x, weights, order, power=power))
    return planning.eager_plan(x, weights, order, power=power)


def backend_for(x: Tensor, layer: TwoLayerReLU | None = None) -> str:
    """The name of the back end that `layer(x)` would run on: `plan_for(layer, x).backend`.

    With no layer, it is the one that has kernels for x's device and dtype.

    >>> backend_for(torch.zeros(1, 3))
    'cpu'
    """
    if layer is not None:
        return plan_for(layer, x).backend
    if not checks.are_plain(x) or internals.is_transformed():
        return "reference"
    return backends.select(forced.choice.backend, x.device, x.dtype).name
