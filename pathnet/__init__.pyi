from pathnet import data, functional
from pathnet import sklearn as sklearn  # an extra, and so not in __all__
from pathnet.analysis.masses import feature_masses, neuron_masses, plot_masses, plot_neurons
from pathnet.analysis.pruning import prune, subsample
from pathnet.analysis.robustness import certified_radius
from pathnet.analysis.tangent import tangent_kernel
from pathnet.kernels.contract import Plan
from pathnet.kernels.planning.overrides import use_backend, use_route
from pathnet.layer import TwoLayerReLU, backend_for, plan_for
from pathnet.modules import (
    FuseReport,
    convert,
    fuse,
    network_path_norm,
    prune_on_data,
    total_path_norm,
    unfuse,
)
from pathnet.optim.adam import FusedAdam
from pathnet.optim.losses import Hinge, TruncatedSquared, experiment_penalty, theorem_penalty
from pathnet.optim.proximal import ProximalSGD, prox_
from pathnet.optim.sgd import FusedSGD
from pathnet.sharding.ranks import shard
from pathnet.theory.bounds import paper_gap, rademacher_bound, truncation_level
from pathnet.theory.certificates import (
    certify_classifier,
    certify_regressor,
    truncated_risk,
)
from pathnet.theory.certified_fit import fit_for_certificate
from pathnet.theory.codes.certify import certify_code
from pathnet.theory.codes.network import decode
from pathnet.theory.codes.search import ShortCode, fit_short_code
from pathnet.theory.fourier import FourierTarget
from pathnet.theory.held_out import certify_held_out, certify_held_out_regressor
from pathnet.theory.statement import Certificate
from pathnet.training.checkpoints.storage import load_layer
from pathnet.training.fit import FitResult, fit
from pathnet.training.history import History
from pathnet.tuning import Tuning, tune

__version__: str

__all__ = [
    "Certificate",
    "FitResult",
    "FourierTarget",
    "FuseReport",
    "FusedAdam",
    "FusedSGD",
    "Hinge",
    "History",
    "Plan",
    "ProximalSGD",
    "ShortCode",
    "TruncatedSquared",
    "Tuning",
    "TwoLayerReLU",
    "backend_for",
    "certified_radius",
    "certify_classifier",
    "certify_code",
    "certify_held_out",
    "certify_held_out_regressor",
    "certify_regressor",
    "convert",
    "data",
    "decode",
    "experiment_penalty",
    "feature_masses",
    "fit",
    "fit_for_certificate",
    "fit_short_code",
    "functional",
    "fuse",
    "load_layer",
    "network_path_norm",
    "neuron_masses",
    "paper_gap",
    "plan_for",
    "plot_masses",
    "plot_neurons",
    "prox_",
    "prune",
    "prune_on_data",
    "rademacher_bound",
    "shard",
    "subsample",
    "tangent_kernel",
    "theorem_penalty",
    "total_path_norm",
    "truncated_risk",
    "truncation_level",
    "tune",
    "unfuse",
    "use_backend",
    "use_route",
]
