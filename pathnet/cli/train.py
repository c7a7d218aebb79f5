"""Train a two-layer network, and report its accuracy, path norm and certified error."""

import argparse
import io
import math
import os
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import torch
import torch.distributed as dist

import pathnet
from pathnet import data
from pathnet.cli.certify import held_out_sentence, path_norm_line
from pathnet.cli.options import add_device_and_data, check_memory
from pathnet.data.download import download
from pathnet.dispatch.checks import check_nonnegative

MODES = {
    "full width": "full width: Adam on all the neurons, as in the paper",
    "drop": "drop: the paper's Adam, with dead neurons dropped",
    "solver": "solver: it chooses the neurons and step size; --no-shrink is the paper's training",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(*names: str, default: float, text: str) -> None:
        parser.add_argument(
            *names, type=type(default), default=default, help=f"{text} (default: {default})"
        )

    parser.add_argument(
        "--data", choices=data.NAMES, default="digits", help="the data set (default: digits)"
    )
    add_device_and_data(parser)
    parser.add_argument(
        "--classes", type=int, choices=(2, 10), default=2,
        help="2: the paper's task, with the squared loss (default); 10: all, with cross-entropy",
    )  # fmt: skip
    parser.add_argument("-n", "--n", type=int, help="use the first N examples (default: all)")
    option("--lam", "--lambda", default=0.1, text="λ; the penalty is λ √(log₁₀(d) / n)")
    option("--width", default=10_000, text="hidden neurons at the start")
    option("--steps", default=10_000, text="training steps")
    option("--batch", "--batch-size", default=100, text="examples in each step")
    option("--kappa", default=1.0, text="κ, the scale of the initial variances")
    option("--lr", default=1e-3, text="Adam's first learning rate")
    option("--seed", default=0, text="for the initial weights and the batches")
    shrink = parser.add_mutually_exclusive_group()
    shrink.add_argument(
        "--no-shrink",
        dest="shrink",
        action="store_false",
        help="train all the neurons, as in the paper (default: a solver, which may replace them)",
    )
    shrink.add_argument(
        "--drop-only", dest="shrink", action="store_const", const="drop",
        help="train as in the paper, and drop the neurons that die",
    )  # fmt: skip
    parser.add_argument("--out", type=Path, metavar="FILE", help="keep a checkpoint in this file")
    parser.add_argument(
        "--resume", type=Path, nargs="?", const=True, metavar="FILE",
        help="continue the run in FILE (default: --out); give the same options again",
    )  # fmt: skip


def _checkpoint(options: argparse.Namespace) -> Path | None:
    if options.resume is None:
        return options.out
    path = options.out if options.resume is True else options.resume
    if path is None or options.out not in (None, path):
        raise ValueError("--resume continues one file in place; give --resume FILE, or --out FILE")
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}; leave out --resume to start")
    return path


def run(options: argparse.Namespace) -> int:
    """Train, and return the exit status. Under torchrun the neurons are sharded over the ranks."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return _train(options, None)
    if options.device.type == "cuda":
        options.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(options.device)
    dist.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
    try:
        with redirect_stdout(io.StringIO()) if dist.get_rank() else nullcontext():
            return _train(options, dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def _origin_of_neurons(result: pathnet.FitResult, width: int) -> str:
    if result.neurons_replaced:
        return f"new ones; the solver replaced all {width} initial neurons"
    if result.mode == "solver":
        return "the initial ones, which the solver may have merged, pruned or added to"
    return f"the initial ones, of which {width - result.layer.width} were dropped"


def _train(options: argparse.Namespace, group: dist.ProcessGroup | None) -> int:
    check_nonnegative("--lam λ", options.lam)
    checkpoint = _checkpoint(options)
    if group is not None:  # one rank on each machine downloads
        needs_download = options.data_dir is None and options.data != "digits"
        if needs_download and os.environ["LOCAL_RANK"] == "0":
            download(options.data)
        dist.barrier(group)
    x, y, x_test, y_test = data.load(
        options.data, options.data_dir, classes=options.classes, n=options.n
    )
    (n, d), binary = x.shape, options.classes == 2
    check_memory(d, options.width, 1 if binary else 10, options.device)
    torch.manual_seed(options.seed)
    layer = pathnet.TwoLayerReLU(d, options.width, 1 if binary else 10, init_scale=options.kappa)

    start = time.perf_counter()
    result = pathnet.fit(
        layer.to(options.device),
        x,
        y,
        penalty=pathnet.experiment_penalty(options.lam, n, d),
        steps=options.steps,
        batch_size=options.batch,
        lr=options.lr,
        shrink=options.shrink,
        seed=options.seed,
        loss="squared" if binary else "cross_entropy",
        checkpoint=checkpoint,
        resume=options.resume is not None,
        group=group,
    )
    seconds, layer = time.perf_counter() - start, result.layer
    norm = layer.path_norm().item()
    report = {
        "data": f"{options.data}, {options.classes} classes, n={n}, d={d}, λ={options.lam:g}",
        "mode": MODES[str(result.mode)],
        "train accuracy": f"{data.accuracy(layer, x, y):.2%}",
        "test accuracy": f"{data.accuracy(layer, x_test, y_test):.2%}",
        "path norm": f"{norm:.4g} (P/√n = {norm / math.sqrt(n):.4g})",
        "width": f"{layer.width} of {options.width}",
        "neurons": _origin_of_neurons(result, options.width),
        "back end": pathnet.backend_for(layer.hidden_weight),
        "time": f"{seconds:.1f} s, to step {result.steps} of {options.steps}",
    }
    if result.skipped_steps:
        report["skipped steps"] = str(result.skipped_steps)
    if binary:
        report["paper's bound"] = path_norm_line(pathnet.certify_classifier(layer, x, y))
    print(held_out_sentence(pathnet.certify_held_out(layer, x_test, y_test)), end="\n\n")
    for name, value in report.items():
        print(f"{name:<15} {value}")
    return 130 if result.interrupted else 0
