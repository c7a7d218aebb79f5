"""Fused kernels for wide two-layer ReLU networks with path-norm regularisation."""

from pathnet import functional
from pathnet.kernels.dispatch import use_backend
from pathnet.layer import TwoLayerReLU, backend_for
from pathnet.models import convert, total_path_norm
from pathnet.training.adam import FusedAdam
from pathnet.training.proximal import ProximalSGD, prox_
