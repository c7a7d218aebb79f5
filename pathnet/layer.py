"""The layer."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from pathnet import checks, functional
from pathnet.kernels import dispatch, reference
from pathnet.kernels.contract import Weights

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

    def __init__(
        self,
        in_features: int,
        width: int,
        out_features: int = 1,
        *,
        bias: bool = True,
        output_bias: bool = False,
        init_scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("in_features", in_features)
        checks.check_count("width", width)
        checks.check_count("out_features", out_features)
        checks.check_nonnegative("init_scale", init_scale)
        self.init_scale = init_scale

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.register_parameter("hidden_weight", parameter(width, in_features))
        self.register_parameter("hidden_bias", parameter(width) if bias else None)
        self.register_parameter("output_weight", parameter(out_features, width))
        self.register_parameter("output_bias", parameter(out_features) if output_bias else None)
        if not self.hidden_weight.is_meta:  # where drawing nothing would take a millisecond
            self.reset_parameters()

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
        return Weights(self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias)

    def reset_parameters(self) -> None:
        """The paper's initialisation."""
        for weight in (self.hidden_weight, self.output_weight):
            nn.init.normal_(weight, std=math.sqrt(2 * self.init_scale / weight.shape[1]))
        for bias in (self.hidden_bias, self.output_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    @overload
    def forward(self, x: Tensor, return_path_norm: Literal[False] = False) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, return_path_norm: Literal[True]) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, return_path_norm: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Map (..., in_features) to (..., out_features); on request, give the path norm too."""
        weights = self.weights
        with_norm = not isinstance(return_path_norm, torch.fx.Proxy) and bool(return_path_norm)
        if not torch.compiler.is_compiling() and dispatch.is_small(x, weights, with_norm):
            # The checks would be a tenth of this call. They run only to name what PyTorch refused.
            try:
                y = reference.output(x, weights)
            except RuntimeError:
                pass
            else:
                return (y, reference.path_norm(weights)) if with_norm else y
        y, norm = functional.evaluate(x, weights, with_norm)
        return y if norm is None else (y, norm)

    def path_norm(self) -> Tensor:
        """The path norm alone. `layer(x, return_path_norm=True)` saves a pass over the weights."""
        return functional.path_norm(self.hidden_weight, self.hidden_bias, self.output_weight)

    @classmethod
    def from_weights(
        cls,
        hidden_weight: Tensor,
        hidden_bias: Tensor | None,
        output_weight: Tensor,
        output_bias: Tensor | None = None,
    ) -> "TwoLayerReLU":
        """A layer that shares these tensors. A Parameter is kept as the same object."""
        weights = Weights(hidden_weight, hidden_bias, output_weight, output_bias)
        checks.check_weights(weights, mixed_dtypes=True)
        layer = cls(1, 1, device="meta")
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
        if reason := why_not_fusable(list(sequential)) or why_not_plain(sequential, nn.Sequential):
            raise ValueError(f"this Sequential cannot be replaced: {reason}")
        first, last = sequential[0], sequential[2]
        assert isinstance(first, nn.Linear)
        assert isinstance(last, nn.Linear)
        layer = cls.from_weights(first.weight, first.bias, last.weight, last.bias)
        return layer.train(sequential.training)

    def to_sequential(self) -> nn.Sequential:
        """`nn.Sequential(Linear, ReLU, Linear)` that shares this layer's parameters."""

        def linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
            module = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            module.register_parameter("weight", weight)
            module.register_parameter("bias", bias)
            return module

        hidden = linear(self.hidden_weight, self.hidden_bias)
        output = linear(self.output_weight, self.output_bias)
        return nn.Sequential(hidden, nn.ReLU(), output).train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        rename_keys(state_dict, prefix, SEQUENTIAL_KEYS)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, width={self.width}, "
            f"out_features={self.out_features}, bias={self.hidden_bias is not None}, "
            f"output_bias={self.output_bias is not None}"
        )


def rename_keys(state_dict: dict[str, Any], prefix: str, names: dict[str, str]) -> None:
    for old, new in names.items():
        if prefix + old in state_dict and prefix + new not in state_dict:
            state_dict[prefix + new] = state_dict.pop(prefix + old)


def why_not_plain(module: nn.Module, kind: type[nn.Module]) -> str | None:
    """What a replacement of this module would lose, if anything."""
    name = type(module).__name__
    if type(module).forward is not kind.forward or "forward" in vars(module):
        return f"{name} has a forward of its own"
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    if any(getattr(module, kind_of_hook) for kind_of_hook in hooks):
        return f"{name} has hooks, which would no longer run"
    return None


def why_not_fusable(modules: list[nn.Module]) -> str | None:
    kinds = [nn.Linear, nn.ReLU, nn.Linear]
    if [type(module) for module in modules] != kinds:
        return f"it holds {', '.join(type(m).__name__ for m in modules)}, not Linear, ReLU, Linear"
    reasons = (why_not_plain(module, kind) for module, kind in zip(modules, kinds, strict=True))
    return next(filter(None, reasons), None)


def backend_for(x: Tensor, layer: TwoLayerReLU | None = None) -> str:
    """The name of the back end that `layer(x)` would run on.

    With no layer, it is the one for x's device and dtype.

    >>> backend_for(torch.zeros(1, 3))
    'cpu'
    """
    weights = () if layer is None else layer.weights
    if not checks.are_plain(x, *weights) or checks.is_transformed():
        return "reference"
    return dispatch.select(dispatch.forced.name, x.device, x.dtype).name
