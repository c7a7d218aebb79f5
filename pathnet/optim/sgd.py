"""Gradient descent on loss + penalty · path norm, applied inside the backward kernel."""

from torch.distributed import ProcessGroup

from pathnet.dispatch import checks
from pathnet.kernels.contract import RuleName, Settings
from pathnet.layer import TwoLayerReLU
from pathnet.optim.fused import FusedOptimizer
from pathnet.optim.groups import Group, Rates, number


class FusedSGD(FusedOptimizer):
    """SGD for one `TwoLayerReLU`, on loss + penalty · max(path norm − allowance, 0).

    Each step matches `torch.optim.SGD` to rounding, and either loads the other's state dict.
    `momentum` and `weight_decay` are that optimiser's, and the other arguments are `FusedAdam`'s.
    Without momentum it keeps no state.

    >>> optimizer = FusedSGD(TwoLayerReLU(8, 100), lr=0.01, penalty=1e-3, momentum=0.9)
    >>> loss = optimizer.train_step(torch.rand(32, 8), torch.rand(32))
    """

    LACKS = ("dampening", "nesterov", "maximize", "differentiable")

    def __init__(
        self,
        layer: TwoLayerReLU,
        lr: Rates,
        penalty: float = 0.0,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        allowance: float = 0.0,
        graph: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        own = {"momentum": momentum, "weight_decay": weight_decay, "dampening": 0}
        super().__init__(
            layer, lr, own | {"penalty": penalty, "allowance": allowance}, graph, group
        )

    def _settings(self, group: Group) -> Settings:
        momentum, decay = number(group, "momentum"), number(group, "weight_decay")
        return Settings(number(group, "lr"), beta1=momentum, coupled_decay=decay)

    def _check(self, settings: Settings) -> None:
        checks.check_nonnegative("momentum", settings.beta1)

    def _rule(self) -> RuleName:
        return "momentum" if any(group["momentum"] for group in self.param_groups) else "sgd"
