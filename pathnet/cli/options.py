"""Options that several commands take."""

import argparse
from pathlib import Path

import psutil
import torch


def _device(text: str) -> torch.device:
    try:
        torch.ones(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not usable: {str(error).splitlines()[0]}"
        ) from error
    return torch.device(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default), cuda, ...")


def add_device_and_data(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")


def check_memory(d: int, width: int, k: int, device: torch.device) -> None:
    """Raise MemoryError for a layer that cannot fit, since Linux may kill the process silently."""
    copies = 4 if device.type == "cpu" else 1  # the layer, its copy and two moments
    needed, present = 4 * copies * width * (d + k + 1), psutil.virtual_memory().total
    if needed > present:
        raise MemoryError(
            f"width {width} needs {needed / 1e9:.1f} GB, and this machine has "
            f"{present / 1e9:.1f} GB; lower --width"
        )
