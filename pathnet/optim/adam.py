"""Adam on loss + penalty · path norm, applied inside the backward kernel."""

from typing import Any

from torch.distributed import ProcessGroup

from pathnet.dispatch import checks
from pathnet.kernels.contract import RuleName, Settings
from pathnet.layer import TwoLayerReLU
from pathnet.optim.fused import FusedOptimizer
from pathnet.optim.groups import Group, Rates, number


class FusedAdam(FusedOptimizer):
    """Adam for one `TwoLayerReLU`, on loss + penalty · max(path norm − allowance, 0).

    Each step matches `torch.optim.AdamW` to rounding, and either loads the other's state dict.

    Args:
        layer: the layer to train, in float32 or float64. For 16-bit matmuls, call `train_step`
            under autocast.
        lr: the learning rate, or a dict with one for each parameter by name. Each parameter then
            has a group of its own.
        penalty: the multiplier of the path norm.
        allowance: the path norm up to which there is no penalty.
        betas: the decay rates of the two moments, each in [0, 1).
        eps: added to the square root of the second moment.
        weight_decay: decoupled weight decay, as in `torch.optim.AdamW`.
        graph: on a GPU, replay each step as a CUDA graph. The loss must then depend on nothing
            but its arguments, and must not wait for the GPU.
        group: the ranks that hold the other shards of a layer from `shard`. Each passes the same
            batch to `train_step`, and gets the whole loss.

    Raises:
        TypeError: if `layer` is no `TwoLayerReLU`, has 16-bit or computed weights, or is wrapped
            in DDP or FSDP; or if a setting is not a number.
        ValueError: if a setting is out of range, weights are tied, or `group` does not go with
            the layer.

    >>> optimizer = FusedAdam(TwoLayerReLU(8, 100), lr=1e-3, penalty=1e-3)
    >>> loss = optimizer.train_step(torch.rand(32, 8), torch.rand(32))
    """

    LACKS = ("amsgrad", "maximize", "differentiable")

    def __init__(
        self,
        layer: TwoLayerReLU,
        lr: Rates = 1e-3,
        penalty: float = 0.0,
        *,
        allowance: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        graph: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        own = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults = {"penalty": penalty, "allowance": allowance, "decoupled_weight_decay": True}
        super().__init__(layer, lr, own | defaults, graph, group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:  # without this key, decay is torch.optim.Adam's
            group.setdefault("decoupled_weight_decay", not group.setdefault("weight_decay", 0.0))
        super().__setstate__(state)

    def _settings(self, group: Group) -> Settings:
        try:
            beta1, beta2 = map(float, group["betas"])
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"betas must be two numbers, such as (0.9, 0.999), got {group['betas']!r}"
            ) from None
        decay = number(group, "weight_decay")
        decays = (0.0, decay) if group["decoupled_weight_decay"] else (decay, 0.0)
        return Settings(number(group, "lr"), beta1, beta2, number(group, "eps"), *decays)

    def _check(self, settings: Settings) -> None:
        checks.check_positive("eps", settings.eps)
        if not (0 <= settings.beta1 < 1 and 0 <= settings.beta2 < 1):
            raise ValueError(f"betas is {settings[1:3]}; it must be two numbers in [0, 1)")

    def _rule(self) -> RuleName:
        return "adam"
