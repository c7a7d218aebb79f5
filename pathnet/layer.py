"""`TwoLayerReLU`, the layer as an `nn.Module`."""

import math
import warnings
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from pathnet import functional, moved
from pathnet.dispatch import checks, inspection, sequentials
from pathnet.functional import NormName
from pathnet.kernels.contract import Weights, norm_dtype

_MODULE_GETATTR = nn.Module.__getattr__
"""torch.fx replaces this method while it traces, to see which parameters a forward reads."""

_TRACED_WITHOUT_NORM = (
    "return_path_norm is True, but this layer was traced without its norm; trace it with "
    "`torch.fx.symbolic_trace(layer, concrete_args={'return_path_norm': True})`"
)


class TwoLayerReLU(nn.Module):
    """Linear-ReLU-Linear on fused kernels, with its path norm.

    The output is `output_scale` · A relu(W x + c) ** `power` + `output_bias`. The settings `norm`,
    `power` and `output_scale` are attributes, which a pickle holds. Of the three, a state dict
    holds only an `output_scale` other than 1, and loading it sets the layer's.

    Args:
        in_features: The size of each input.
        width: The number of hidden neurons.
        out_features: The size of each output.
        bias: Whether the hidden neurons have a bias.
        output_bias: Whether the outputs have a bias. The paper's network has none.
        init_scale: The paper's κ. Weights start normal, with variance 2κ / fan-in.
        bias_scale: The standard deviation of the hidden biases at the start. The paper's is 0.
        generator: The random generator for the initial weights. It may be on another device.
        norm: "l1" for the paper's path norm, or "l2" for the one that weight decay minimises.
        power: The activation is relu(z) to this power, an integer from 1 to 4.
        output_scale: A constant above 0 that multiplies A, such as 1 / width for a mean-field
            model. The norm includes it. It does not change how A is initialised, and gradients
            are those of the stored A.
        device: The parameters' device.
        dtype: The parameters' floating-point dtype.

    Attributes:
        hidden_weight: W, (width, in_features), as in `nn.Linear`.
        hidden_bias: c, (width,), or None.
        output_weight: A, (out_features, width).
        output_bias: (out_features,), or None.

    Raises:
        ValueError: If a size or a setting is out of range.
        TypeError: If a scale is not a number, or `generator` is not a `torch.Generator`.

    >>> layer = TwoLayerReLU(784, 10_000)
    >>> y, norm = layer(torch.rand(100, 784), return_path_norm=True)
    >>> y.shape, norm.shape
    (torch.Size([100, 1]), torch.Size([]))
    """

    hidden_weight: nn.Parameter
    hidden_bias: nn.Parameter | None
    output_weight: nn.Parameter
    output_bias: nn.Parameter | None

    # The defaults of layers that were pickled before these settings existed.
    norm: NormName = "l1"
    bias_scale: float = 0.0
    power: int = 1
    output_scale: float = 1.0
    _given_scale: float = 1.0

    is_share = False  # the name under which pickles hold `is_shard`
    gives_scores = False  # whether classes split at 0; `fit` sets it for logistic and hinge losses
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
            raise ValueError(
                f"bias_scale is {bias_scale}, but bias=False leaves no bias to draw; "
                "pass bias=True, or leave out bias_scale"
            )
        self.init_scale, self.bias_scale, self.norm = init_scale, bias_scale, norm
        self.power = checks.power_of(power)
        self._set_scale(output_scale)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.register_parameter("hidden_weight", parameter(width, in_features))
        self.register_parameter("hidden_bias", parameter(width) if bias else None)
        self.register_parameter("output_weight", parameter(out_features, width))
        self.register_parameter("output_bias", parameter(out_features) if output_bias else None)
        if self.hidden_weight.is_meta:  # even there, drawing would take a millisecond
            return
        if generator is None:  # a subclass's own reset_parameters may take no argument
            self.reset_parameters()
        else:
            self.reset_parameters(generator)

    @property
    def in_features(self) -> int:
        """The size of each input."""
        return self.hidden_weight.shape[1]

    @property
    def width(self) -> int:
        """The number of hidden neurons."""
        return self.hidden_weight.shape[0]

    @property
    def out_features(self) -> int:
        """The size of each output."""
        return self.output_weight.shape[0]

    @property
    def is_shard(self) -> bool:
        """Whether this is one rank's shard of a layer, from `shard`."""
        return self.is_share

    @property
    def applied_scale(self) -> float:
        """The scale that the layer applies, which is normally `output_scale`.

        A subclass with its own `forward` may have an attribute of that name which it applies
        itself, as programs from before 0.4 do. It gets the scale that the constructor was given.
        """
        if type(self).forward is TwoLayerReLU.forward:
            return self.output_scale
        return self._given_scale

    def _set_scale(self, output_scale: float) -> None:
        if (scale := checks.output_scale_of(output_scale)) != self.applied_scale:
            self.__dict__.update(output_scale=scale, _given_scale=scale)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "output_scale" and type(self).forward is not TwoLayerReLU.forward:
            warnings.warn(
                f"{type(self).__name__} has its own forward, so the layer leaves it to that code "
                f"to apply output_scale={value!r}. Give the attribute another name, or pass "
                "output_scale= to TwoLayerReLU.__init__ to have the layer apply it.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    @property
    def weights(self) -> Weights:
        """The four stored parameters as a named tuple, with None for a bias that is absent."""
        own: dict[str, Any] = self._parameters  # three times as fast as four attributes
        is_plain = type(self) is TwoLayerReLU and TwoLayerReLU.__getattr__ is _MODULE_GETATTR
        if is_plain and tuple(own) == Weights._fields:
            return checks.as_weights(own.values())
        return Weights(self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias)

    @property
    def function_weights(self) -> Weights:
        """The weights of the function that the layer computes, with `output_scale` multiplied in.

        Code that reads the weights in place of calling the layer uses these. They are
        differentiable. At a scale of 1 they are the parameters themselves. At any other, 16-bit
        weights are widened to float32, since the scaled ones could underflow.
        """
        if (scale := checks.output_scale_of(self.applied_scale)) == 1:
            return self.weights
        weights = self.weights.map(lambda w: w.to(norm_dtype(w.dtype)))
        return weights._replace(output_weight=scale * weights.output_weight)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw the initial weights again, in place, by `init_scale` and `bias_scale`.

        Args:
            generator: The random generator, on any device. The default is PyTorch's global one.

        Raises:
            TypeError: If `generator` is not a `torch.Generator`.

        >>> TwoLayerReLU(8, 100).reset_parameters(torch.Generator().manual_seed(0))
        """
        checks.check_generator(generator)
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
        """Compute the output, and on request the path norm in the same pass over the weights.

        Args:
            x: The input, (..., in_features).
            return_path_norm: Whether to return the norm too.

        Returns:
            The (..., out_features) output, or a pair of it and the scalar norm.

        Raises:
            ValueError: If x has the wrong shape or is on another device than the weights.
            TypeError: If x is not a tensor of the weights' dtype, outside autocast.

        >>> TwoLayerReLU(8, 100, 3)(torch.rand(2, 5, 8)).shape
        torch.Size([2, 5, 3])
        """
        if isinstance(return_path_norm, Proxy):  # a graph cannot branch on its argument
            torch._assert(return_path_norm != True, _TRACED_WITHOUT_NORM)  # noqa: E712
            return_path_norm = False
        order = checks.order_of(self.norm) if return_path_norm else 0
        y, norm = functional.evaluate(
            x, self.weights, order, 0.0, False, self.power, self.applied_scale
        )
        return y if norm is None else (y, norm)

    def with_activity(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the output, and each neuron's activations summed over the samples.

        Args:
            x: The input, (..., in_features).

        Returns:
            The (..., out_features) output and the (width,) sums. Both are differentiable.

        Raises:
            TypeError: If the layer has hooks or its own `forward`, which this would bypass.
            ValueError: If x has the wrong shape or is on another device than the weights.

        >>> y, activity = TwoLayerReLU(8, 100, 8).with_activity(torch.rand(32, 8))
        >>> l1_penalty, dead = activity.sum() / 32, activity == 0
        """
        if inspection.has_hooks(self) or inspection.has_own_forward(self, TwoLayerReLU):
            raise TypeError(
                f"this {type(self).__name__} has a hook or its own forward, which with_activity "
                "would bypass; remove it, or call the layer and compute the activations yourself"
            )
        y, activity = functional.evaluate(
            x, self.weights, 0, 0.0, True, self.power, self.applied_scale
        )
        assert activity is not None
        return y, activity

    def path_norm(self) -> Tensor:
        """Compute the path norm alone, in a pass of its own over the weights.

        This is the norm of the weights that a call would use, times `output_scale`. Whatever a hook
        does to the input or the output is left out.

        Returns:
            A differentiable scalar, in float32 or wider.

        Raises:
            TypeError: If your own forward pre-hook sets a weight, which may now be stale.

        >>> layer = TwoLayerReLU.from_weights(torch.ones(3, 2), None, torch.ones(1, 3))
        >>> layer.path_norm().item()
        6.0
        """
        if self._forward_pre_hooks:
            inspection.refresh_weights(self)
        order = checks.order_of(self.norm)
        return functional.norm_of(self.weights, order, self.power, self.applied_scale)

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
        """Make a layer that shares the memory of these tensors.

        A Parameter is kept as the same object. Any other tensor becomes a new Parameter, so no
        gradient flows back to it. If it requires one, there is a warning.

        Args:
            hidden_weight: (width, in_features).
            hidden_bias: (width,), or None.
            output_weight: (out_features, width).
            output_bias: (out_features,), or None.
            norm: "l1" or "l2".
            power: The power of the ReLU, an integer from 1 to 4.
            output_scale: A constant above 0 that multiplies `output_weight`.

        Returns:
            The layer.

        Raises:
            ValueError: If the shapes or devices do not match, or if a setting is out of range.
            TypeError: If a weight is not a floating-point tensor.

        >>> TwoLayerReLU.from_weights(torch.randn(50, 8), None, torch.randn(1, 50)).width
        50
        """
        weights = Weights(hidden_weight, hidden_bias, output_weight, output_bias)
        checks.check_weights(weights, mixed_dtypes=True)
        checks.order_of(norm)
        layer = cls(1, 1, device="meta")
        layer.norm, layer.power = norm, checks.power_of(power)
        layer._set_scale(output_scale)
        for name, weight in weights._asdict().items():
            layer.register_parameter(name, _as_parameter(name, weight))
        return layer

    @classmethod
    def from_sequential(cls, sequential: nn.Sequential) -> "TwoLayerReLU":
        """Make the exact replacement for `nn.Sequential(Linear, ReLU, Linear)`.

        Args:
            sequential: Those three modules, with no hooks, subclasses or further state.

        Returns:
            A layer that shares the Sequential's parameters, so that an existing optimiser still
            works. It also loads the Sequential's state dicts.

        Raises:
            TypeError: If `sequential` is not an `nn.Sequential`.
            ValueError: If the layer would compute something else, or lose any state.

        >>> old = nn.Sequential(nn.Linear(8, 100), nn.ReLU(), nn.Linear(100, 1))
        >>> TwoLayerReLU.from_sequential(old).hidden_weight is old[0].weight
        True
        """
        return cls.from_weights(*sequentials.weights_of(sequential)).train(sequential.training)

    def to_sequential(self) -> nn.Sequential:
        """Convert the layer to plain PyTorch modules.

        Returns:
            `nn.Sequential(Linear, ReLU, Linear)`, which shares this layer's parameters.

        Raises:
            ValueError: If the power or the output scale is not 1, or if the layer has hooks, its
                own `forward` or further state.

        >>> TwoLayerReLU(8, 100).to_sequential()[2]
        Linear(in_features=100, out_features=1, bias=False)
        """
        checks.check_power_one(
            self.power, "to_sequential", "nn.ReLU has no power, so keep the layer"
        )
        if self.applied_scale != 1:
            raise ValueError(
                f"output_scale is {self.output_scale}, which a Sequential that shares these "
                "parameters cannot hold; for a copy with the scale multiplied in, use "
                "`TwoLayerReLU.from_weights(*layer.function_weights.map(lambda w: "
                "w.detach().clone())).to_sequential()`"
            )
        if reason := inspection.why_not_replaceable(self, TwoLayerReLU, *Weights._fields):
            raise ValueError(
                f"this layer cannot be replaced by a Sequential: {reason}; remove that first, or "
                "keep the layer"
            )
        return sequentials.holding(self.weights).train(self.training)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.power != 1:
            state["power"] = _StoredPower(self.power)
        if self.applied_scale != 1:
            state["_given_scale"] = _StoredScale(self.applied_scale)
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if self.applied_scale != 1:  # a key that releases without scales refuse
            scale = checks.output_scale_of(self.applied_scale)
            destination[prefix + "output_scale"] = torch.tensor(
                scale, dtype=torch.float64, device="cpu"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        sequentials.rename_keys(state_dict, prefix, sequentials.KEYS)
        if (scale := state_dict.pop(prefix + "output_scale", None)) is not None:
            checks.check_number(prefix + "output_scale", scale)
            self._set_scale(float(scale))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, width={self.width}, "
            f"out_features={self.out_features}, bias={self.hidden_bias is not None}, "
            f"output_bias={self.output_bias is not None}"
        )
        for name in ("norm", "power", "output_scale"):
            if (value := getattr(self, name)) != getattr(TwoLayerReLU, name):
                text += f", {name}={value!r}"
        return text


class _StoredPower(int):
    """Unpickles through a function that releases without powers lack, so they refuse the layer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return checks.power_of, (int(self),)


class _StoredScale(float):
    """Unpickles through a function that releases without scales lack, so they refuse the layer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return checks.output_scale_of, (float(self),)


def _as_parameter(name: str, weight: Tensor | None) -> nn.Parameter | None:
    if weight is None or isinstance(weight, nn.Parameter):
        return weight
    if weight.requires_grad and torch.is_grad_enabled():
        warnings.warn(
            f"{name} requires a gradient, but from_weights makes it a new Parameter, so none will "
            f"reach it or what it was computed from. Pass `{name}.detach()` if you mean that. "
            "Otherwise call pathnet.functional.two_layer_relu on the tensors, or pass a constant "
            "factor of output_weight as output_scale.",
            stacklevel=3,
        )
    return nn.Parameter(weight)


__getattr__ = moved.names(__name__, backend_for="modules.plans", plan_for="modules.plans")
