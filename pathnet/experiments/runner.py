"""Running an experiment's grid, resumably, into a CSV, a table and a plot."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

import pathnet
from pathnet.io import tables
from pathnet.io.files import write_atomically
from pathnet.io.tables import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Context(NamedTuple):
    """The options that all the runs of an experiment have in common."""

    device: torch.device
    data_dir: Path | None
    shrink: Literal["drop", False]
    checkpoint: Path | None = None

    def fit(
        self, layer: pathnet.TwoLayerReLU, *data: torch.Tensor, **options: Any
    ) -> pathnet.TwoLayerReLU:
        """Train with the paper's optimiser, and resume from the checkpoint if there is one."""
        result = pathnet.fit(
            layer.to(self.device),
            *data,
            shrink=self.shrink,
            checkpoint=self.checkpoint,
            resume=True,
            progress=False,
            **options,
        )
        if result.interrupted:
            raise KeyboardInterrupt
        return result.layer.requires_grad_(False)


class Experiment(NamedTuple):
    """An experiment's runs, the measurement of one, and the table and plot of them all."""

    grid: Callable[[bool], list[Row]]  # each run's settings but its seed; True is --quick
    measure: Callable[[Row, Context], Row]
    table: Callable[["DataFrame"], str]
    plot: Callable[["DataFrame", "Figure"], None]


def run(experiment: Experiment, runs: Sequence[Row], path: Path, context: Context) -> str:
    """Add the missing runs to the CSV at `path`. The table and plot beside it show all its rows."""
    from matplotlib.figure import Figure
    from tqdm.auto import tqdm

    path.parent.mkdir(parents=True, exist_ok=True)
    rows = tables.read(path) if path.exists() else []
    if rows and not runs[0].keys() <= rows[0].keys():
        raise ValueError(f"{path} holds another experiment's results; choose another --out")
    missing = [run for run in runs if not any(run.items() <= row.items() for row in rows)]

    def checkpoint_of(settings: Row) -> Path:
        return path.with_suffix(f".{zlib.crc32(repr(settings).encode()):08x}.safetensors")

    for finished in (run for run in runs if run not in missing):  # a kill may have left it
        checkpoint_of(finished).unlink(missing_ok=True)
    with tqdm(missing, total=len(runs), initial=len(runs) - len(missing), unit="run") as bar:
        for settings in bar:
            bar.set_postfix(settings)
            checkpoint = checkpoint_of(settings)
            torch.manual_seed(settings["seed"])
            measured = experiment.measure(settings, context._replace(checkpoint=checkpoint))
            rows.append(settings | measured)
            tables.write(path, rows)
            checkpoint.unlink(missing_ok=True)

    results, figure = tables.frame(path), Figure(figsize=(10, 3.8), layout="constrained")
    table = experiment.table(results)
    write_atomically(path.with_suffix(".md"), f"{table}\n".encode())
    experiment.plot(results, figure)
    figure.savefig(path.with_suffix(".png"), dpi=100)
    return table
