# For editors and type checkers. `as` marks a name as public for those that ignore __all__.

from pathnet import data as data
from pathnet import functional as functional
from pathnet import sklearn as sklearn
from pathnet.analysis.masses import feature_masses as feature_masses
from pathnet.analysis.masses import neuron_masses as neuron_masses
from pathnet.analysis.masses import plot_masses as plot_masses
from pathnet.analysis.masses import plot_neurons as plot_neurons
from pathnet.analysis.pruning import prune as prune
from pathnet.analysis.pruning import subsample as subsample
from pathnet.analysis.robustness import certified_radius as certified_radius
from pathnet.analysis.tangent import tangent_kernel as tangent_kernel
from pathnet.kernels.contract import Plan as Plan
from pathnet.kernels.planning.overrides import use_backend as use_backend
from pathnet.kernels.planning.overrides import use_route as use_route
from pathnet.layer import TwoLayerReLU as TwoLayerReLU
from pathnet.modules import FuseReport as FuseReport
from pathnet.modules import convert as convert
from pathnet.modules import fuse as fuse
from pathnet.modules import network_path_norm as network_path_norm
from pathnet.modules import prune_on_data as prune_on_data
from pathnet.modules import total_path_norm as total_path_norm
from pathnet.modules import unfuse as unfuse
from pathnet.modules.plans import backend_for as backend_for
from pathnet.modules.plans import plan_for as plan_for
from pathnet.optim.adam import FusedAdam as FusedAdam
from pathnet.optim.losses import Hinge as Hinge
from pathnet.optim.losses import TruncatedSquared as TruncatedSquared
from pathnet.optim.losses import experiment_penalty as experiment_penalty
from pathnet.optim.losses import theorem_penalty as theorem_penalty
from pathnet.optim.proximal import ProximalSGD as ProximalSGD
from pathnet.optim.proximal import prox_ as prox_
from pathnet.optim.sgd import FusedSGD as FusedSGD
from pathnet.sharding.ranks import shard as shard
from pathnet.theory.bounds import paper_gap as paper_gap
from pathnet.theory.bounds import rademacher_bound as rademacher_bound
from pathnet.theory.bounds import truncation_level as truncation_level
from pathnet.theory.certificates import certify_classifier as certify_classifier
from pathnet.theory.certificates import certify_regressor as certify_regressor
from pathnet.theory.certificates import truncated_risk as truncated_risk
from pathnet.theory.certified_fit import fit_for_certificate as fit_for_certificate
from pathnet.theory.codes.certify import certify_code as certify_code
from pathnet.theory.codes.network import decode as decode
from pathnet.theory.codes.search import ShortCode as ShortCode
from pathnet.theory.codes.search import fit_short_code as fit_short_code
from pathnet.theory.fourier import FourierTarget as FourierTarget
from pathnet.theory.held_out import certify_held_out as certify_held_out
from pathnet.theory.held_out import certify_held_out_regressor as certify_held_out_regressor
from pathnet.theory.statement import Certificate as Certificate
from pathnet.training.checkpoints.storage import load_layer as load_layer
from pathnet.training.fit import FitResult as FitResult
from pathnet.training.fit import fit as fit
from pathnet.training.history import History as History
from pathnet.tuning import Tuning as Tuning
from pathnet.tuning import tune as tune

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
