"""The paper's experiments. `runner` says what an experiment is, and runs one."""

from pathnet.experiments import approximation, classification, rates
from pathnet.experiments.runner import Experiment

EXPERIMENTS: dict[str, Experiment] = {
    "table2": classification.TABLE_2,
    "width": classification.WIDTH,
    "init": classification.INIT,
    "approximation": approximation.EXPERIMENT,
    "rates": rates.EXPERIMENT,
}
