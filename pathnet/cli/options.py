"""Options that several commands take."""

import argparse
from pathlib import Path

import torch


def _device(text: str) -> torch.device:
    try:
        torch.ones(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not usable: {str(error).splitlines()[0]}"
        ) from error
    return torch.device(text)


def add_device_and_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default), cuda, ...")
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")
