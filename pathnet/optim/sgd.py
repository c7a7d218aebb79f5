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

    Args:
        layer: the layer to train, in float32 or float64. For 16-bit matmuls, call `train_step`
            under autocast.
        lr: the learning rate, or a dict with one for each parameter by name. Each parameter then
            has a group of its own.
        penalty: the multiplier of the path norm.
        momentum: as in `torch.optim.SGD`. Without it, the optimiser keeps no state.
        weight_decay: the multiple of each parameter that is added to its gradient.
        allowance: the path norm up to which there is no penalty.
        graph: on a GPU, replay each step as a CUDA graph. The loss must then depend on nothing
            but its arguments, and must not wait for the GPU.
        group: the ranks that hold the other shards of a layer from `shard`. Each passes the same
            batch to `train_step`, and gets the whole loss.

    Raises:
        TypeError: if `layer` is no `TwoLayerReLU`, has 16-bit or computed weights, or is wrapped
            in DDP or FSDP; or if a setting is not a number.
        ValueError: if a setting is out of range, weights are tied, or `group` does not go with
            the layer.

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
