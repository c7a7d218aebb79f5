"""Time each way of running a layer on this machine, and keep the fastest right one."""

import argparse

import torch

import pathnet
from pathnet import tuning
from pathnet.cli.options import add_device, check_memory
from pathnet.dispatch.checks import check_count
from pathnet.kernels.planning import tuned

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = {"batch": 100, "in-features": 784, "width": 10_000, "out-features": 1, "power": 1}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    add_device(parser)
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="(default: float32)")
    parser.add_argument(
        "--modes", nargs="+", choices=tuning.MODES, default=tuning.MODES, help="(default: all)"
    )
    parser.add_argument(
        "--input-gradient", action="store_true", help="also compute the input's gradient"
    )
    parser.add_argument("--seconds", type=float, default=30.0, help="time allowed (default: 30)")


def run(options: argparse.Namespace) -> int:
    check_count("--batch", options.batch)
    check_memory(options.in_features, options.width, options.out_features, options.device)
    place = {"device": options.device, "dtype": DTYPES[options.dtype]}
    sizes = options.in_features, options.width, options.out_features
    layer = pathnet.TwoLayerReLU(*sizes, power=options.power, **place)
    x = torch.randn(options.batch, options.in_features, **place)
    x.requires_grad_(options.input_gradient)
    result = pathnet.tune(layer, x, modes=options.modes, seconds=options.seconds)
    print(f"{tuned.hardware(x.device)}\n{result}\nThe choices go to {tuned.path()}")
    return int(any(trial.verdict == "wrong" for trial in result.trials))
