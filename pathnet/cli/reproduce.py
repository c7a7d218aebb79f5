"""Run one of the paper's experiments. Run it again to resume."""

import argparse
import importlib.util
from pathlib import Path

from pathnet.cli.options import add_device_and_data
from pathnet.dispatch.checks import check_count
from pathnet.experiments import EXPERIMENTS, runner
from pathnet.io import tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=EXPERIMENTS, help="the experiment")
    add_device_and_data(parser)
    parser.add_argument(
        "--seeds", type=int, help="runs of each setting (default: 5; with --quick, 1)"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, in under two minutes")
    parser.add_argument("--width", type=int, help="for table2 and init, in place of 10,000")
    parser.add_argument("--no-shrink", action="store_true", help="keep dead neurons")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results"),
        help="the folder to write to (default: results)",
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="COLUMN=VALUES",
        help="run a part of the grid, such as data=mnist width=16,64",
    )  # fmt: skip


def run(options: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("matplotlib", "pandas"))):
        raise OSError("the tables and plots need the plot extra: pip install matplotlib pandas")
    seeds = (1 if options.quick else 5) if options.seeds is None else options.seeds
    check_count("--seeds", seeds)
    experiment = EXPERIMENTS[options.name]
    runs = [
        {**row, "seed": seed} for seed in range(seeds) for row in experiment.grid(options.quick)
    ]
    name = f"{options.name}-quick" if options.quick else options.name
    if options.no_shrink:
        name += "-no-shrink"
    if options.width is not None:
        if len({row["width"] for row in runs}) > 1:
            raise ValueError(f"{options.name} varies the width; choose some with --only width=...")
        runs, name = [{**row, "width": options.width} for row in runs], f"{name}-{options.width}"
    for condition in options.only:
        column, _, values = condition.partition("=")
        allowed = [tables.parse(value) for value in values.split(",")]
        if not (kept := [row for row in runs if row.get(column) in allowed]):
            raise ValueError(
                f"no run has {condition}; give --only a column and a value of the grid, whose "
                f"first run is {runs[0]}"
            )
        runs = kept
    path = options.out / f"{name}.csv"
    context = runner.Context(
        options.device, options.data_dir, False if options.no_shrink else "drop"
    )
    print(runner.run(experiment, runs, path, context))
    print(f"\nWrote {path}, and the table and plot beside it.")
    return 0
