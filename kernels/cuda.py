"""The per-neuron kernels of csrc/cuda. 16-bit tensors are computed in float32."""

import ctypes

import torch
from torch import Tensor

from pathnet.kernels import native, reference
from pathnet.kernels.contract import Gradients, Weights, cast
from pathnet.kernels.native import address, gradients_struct, layer_struct

_SIGNATURES = {
    "pathnet_probe": "i",
    "pathnet_masses": "ppip",
    "pathnet_path_norm_backward": "pppiip",
    "pathnet_prox": "pdip",
}


class CudaKernels:
    def __init__(self) -> None:
        self._library = native.load("cuda", _SIGNATURES)
        self._library.pathnet_error_text.restype = ctypes.c_char_p

    def probe(self) -> None:
        """Raise Unavailable unless the driver can run this build."""
        if error := self._library.pathnet_probe(torch.cuda.current_device()):
            raise native.Unavailable(f"the CUDA library cannot run here: {self._text(error)}")

    def _text(self, error: int) -> str:
        return self._library.pathnet_error_text(error).decode()

    def _launch(self, function: str, weights: Weights, *arguments: bytes | float) -> None:
        wide, device = cast(weights, torch.float32), weights.hidden_weight.device
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            launch = getattr(self._library, function)
            if error := launch(layer_struct(wide), *arguments, device.index, stream):
                raise RuntimeError(f"{function} failed to launch: {self._text(error)}")

    def path_norm(self, weights: Weights) -> Tensor:
        masses = weights.hidden_weight.new_empty(len(weights.hidden_weight), dtype=torch.float32)
        self._launch("pathnet_masses", weights, address(masses))
        return masses.sum()

    def path_norm_backward(
        self, weights: Weights, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        with native.float32_outputs(out, read=accumulate) as wide:
            arguments = address(grad_norm), gradients_struct(wide), accumulate
            self._launch("pathnet_path_norm_backward", weights, *arguments)

    def prox_(self, weights: Weights, step: float) -> None:
        if len(weights.output_weight) > 1:
            reference.prox_(weights, step)
            return
        with native.float32_outputs(weights, read=True) as wide:
            self._launch("pathnet_prox", Weights._make(wide), step)
