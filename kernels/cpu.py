"""The CPU back end: the SIMD kernels of csrc/cpu. 16-bit tensors are computed in float32."""

import os
import struct

import torch
from torch import Tensor

from pathnet.kernels import native
from pathnet.kernels.contract import AdamStep, Gradients, Weights, cast, padded
from pathnet.kernels.native import address, as_float32, gradients_struct, layer_struct

INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_SIGNATURES = {
    "pathnet_forward": "ppqpppi",
    "pathnet_backward": "ppqpppppi",
    "pathnet_adam_step": "ppqpppppi",
    "pathnet_path_norm": "ppi",
    "pathnet_path_norm_backward": "pppii",
    "pathnet_prox": "pdi",
}
_ADAM_STEP = struct.Struct("12P6d")
_WORD = 16  # samples, as in csrc/cpu/saved.h


def best_instruction_set() -> str:
    """The widest that this CPU runs and that PATHNET_CPU_ISA allows."""
    cap = os.environ.get("PATHNET_CPU_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"PATHNET_CPU_ISA is {cap!r}; use one of {', '.join(INSTRUCTION_SETS)}")
    level = native.load("portable", {}).pathnet_instruction_level()
    return INSTRUCTION_SETS[min(level, INSTRUCTION_SETS.index(cap))]


class CpuKernels:
    def __init__(self) -> None:
        self.instruction_set = best_instruction_set()
        self._library = native.load(self.instruction_set, _SIGNATURES)

    def _call(self, function: str, weights: Weights, *arguments: bytes | float) -> None:
        # The thread count is explicit, since OpenMP's own is wrong in a new Python thread.
        wide = cast(weights, torch.float32)
        if getattr(self._library, function)(
            layer_struct(wide), *arguments, torch.get_num_threads()
        ):
            raise MemoryError(f"{function} could not allocate its scratch memory")

    def saves_mask(self, weights: Weights) -> bool:
        return weights.output_weight.shape[0] == 1

    def empty_saved(self, x: Tensor, rows: int, weights: Weights) -> Tensor:
        m, rows = weights.hidden_weight.shape[0], padded(rows, _WORD)
        if self.saves_mask(weights):
            return x.new_empty(rows // _WORD * m, dtype=torch.int16)
        return x.new_empty(rows, m, dtype=torch.float32)

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None, with_norm: bool
    ) -> tuple[Tensor, Tensor | None]:
        n, wide = x.shape[0], as_float32(x)
        y = wide.new_empty(n, weights.output_weight.shape[0])
        norm = wide.new_empty(()) if with_norm else None
        self._call(
            "pathnet_forward", weights, address(wide), n, address(y), address(norm), address(saved)
        )
        return y if wide is x else y.to(x.dtype), norm

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_norm: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> None:
        x, grad_y = as_float32(x), as_float32(grad_y)
        with native.float32_outputs([grad_x, *out], read=False) as (wide_x, *wide):
            pointers = map(address, (saved, grad_y, grad_norm, wide_x))
            self._call(
                "pathnet_backward", weights, address(x), len(x), *pointers, gradients_struct(wide)
            )

    def adam_step(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        loss: Tensor,
        norm: Tensor,
        step: AdamStep,
    ) -> None:
        x, grad_y, loss = as_float32(x), as_float32(grad_y), as_float32(loss)
        state = [address(t) for moments in step.moments for t in moments or (None, None, None)]
        settings = _ADAM_STEP.pack(
            *state, step.lr.item(), *step.betas, step.eps, step.penalty, step.allowance
        )
        pointers = map(address, (saved, grad_y, loss, norm))
        self._call("pathnet_adam_step", weights, address(x), x.shape[0], *pointers, settings)

    def path_norm(self, weights: Weights) -> Tensor:
        norm = weights.hidden_weight.new_empty((), dtype=torch.float32)
        self._call("pathnet_path_norm", weights, address(norm))
        return norm

    def path_norm_backward(
        self, weights: Weights, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        with native.float32_outputs(out, read=accumulate) as wide:
            arguments = address(grad_norm), gradients_struct(wide), accumulate
            self._call("pathnet_path_norm_backward", weights, *arguments)

    def prox_(self, weights: Weights, step: float) -> None:
        with native.float32_outputs(weights, read=True) as wide:
            self._call("pathnet_prox", Weights._make(wide), step)
