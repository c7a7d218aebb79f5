"""What a user would write without pathnet."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathnet.kernels.planning.tuned import hardware

PENALTY = 7e-4
"""About the paper's, on full MNIST."""

Objective = Callable[[Tensor, Tensor], Tensor]


def path_norm(model: nn.Sequential, norm: str = "l1") -> Tensor:
    hidden_weight, hidden_bias, output_weight, *_ = model.parameters()
    if norm == "l2":
        return (output_weight.norm(dim=0) * hidden_weight.norm(dim=1).hypot(hidden_bias)).sum()
    wide = torch.promote_types(hidden_weight.dtype, torch.float32)
    incoming = hidden_weight.abs().sum(1, dtype=wide) + hidden_bias.abs()
    return (output_weight.abs().sum(0) * incoming).sum()


def objective(model: nn.Sequential, penalty: float = PENALTY, norm: str = "l1") -> Objective:
    return lambda x, target: F.mse_loss(model(x), target) + penalty * path_norm(model, norm)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled for the one shape that it will see, which is Inductor's best case."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def wants_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """MKL, PyTorch's default, can be much slower than oneDNN on AMD."""
    return device.type == "cpu" and dtype == torch.float32 and "AMD" in hardware(device)


def onednn_objective(model: nn.Sequential) -> Objective:
    hidden_weight, hidden_bias, *_ = model.parameters()

    def function(x: Tensor, target: Tensor) -> Tensor:
        hidden = F.linear(x.to_mkldnn(), hidden_weight, hidden_bias).to_dense()
        return F.mse_loss(model[2](hidden.relu()), target) + PENALTY * path_norm(model)

    return function


def stepper(model: nn.Module, function: Objective) -> Callable[[Tensor, Tensor], None]:
    return steps_of(torch.optim.Adam(model.parameters(), fused=True), function)


def steps_of(
    optimizer: torch.optim.Optimizer, function: Objective
) -> Callable[[Tensor, Tensor], None]:
    def step(x: Tensor, target: Tensor) -> None:
        optimizer.zero_grad()
        function(x, target).backward()
        optimizer.step()

    return step
