"""The per-neuron kernels of csrc/cuda. 16-bit tensors are computed in float32."""

from ctypes import POINTER, c_char_p, c_double, c_int, c_void_p

import torch
from torch import Tensor

from pathnet.kernels import native, reference
from pathnet.kernels.contract import Gradients, Weights, cast
from pathnet.kernels.native import address

_LAYER, _PLACE = POINTER(native.Layer), [c_int, c_void_p]  # the device and the stream
_SIGNATURES: native.Signatures = {
    "pathnet_probe": [c_int],
    "pathnet_masses": [_LAYER, c_void_p, *_PLACE],
    "pathnet_path_norm_backward": [_LAYER, c_void_p, POINTER(native.Gradients), c_int, *_PLACE],
    "pathnet_prox": [_LAYER, c_double, *_PLACE],
}


class CudaKernels:
    def __init__(self) -> None:
        self._library = native.load("cuda", _SIGNATURES)
        self._library.pathnet_error_text.restype = c_char_p

    def probe(self) -> None:
        """Raise Unavailable unless the driver can run this build."""
        if error := self._library.pathnet_probe(torch.cuda.current_device()):
            raise native.Unavailable(f"the CUDA library cannot run here: {self._text(error)}")

    def _text(self, error: int) -> str:
        return self._library.pathnet_error_text(error).decode()

    def _launch(self, function: str, weights: Weights, order: int, *arguments: object) -> None:
        wide, device = cast(weights, torch.float32), weights.hidden_weight.device
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            launch = getattr(self._library, function)
            if error := launch(native.layer(wide, order), *arguments, device.index, stream):
                raise RuntimeError(f"{function} failed to launch: {self._text(error)}")

    def path_norm(self, weights: Weights, order: int) -> Tensor:
        masses = weights.hidden_weight.new_empty(len(weights.hidden_weight), dtype=torch.float32)
        self._launch("pathnet_masses", weights, order, address(masses))
        return masses.sum()

    def path_norm_backward(
        self, weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        with native.float32_outputs(out, read=accumulate) as wide:
            arguments = address(grad_norm), native.gradients(wide), accumulate
            self._launch("pathnet_path_norm_backward", weights, order, *arguments)

    def prox_(self, weights: Weights, order: int, step: float) -> None:
        if order == 1 and len(weights.output_weight) > 1:
            reference.prox_(weights, order, step)
            return
        with native.float32_outputs(weights, read=True) as wide:
            self._launch("pathnet_prox", Weights._make(wide), order, step)
