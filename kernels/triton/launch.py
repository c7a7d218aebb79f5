"""The one door through which kernels reach a device."""

import functools
from typing import Any, NamedTuple

import torch


class Tiles(NamedTuple):
    """A program's block of the result, the terms that it sums at a time, and its resources."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Card(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(90, 132)  # the interpreter runs an H100's configurations
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def launch(kernel: Any, programs: int, tiles: Tiles, *arguments: Any, **constants: Any) -> None:
    """Launch on the first argument's device and its current stream.

    The grid has one axis, since the other two end at 65,535.
    """
    with torch.cuda.device(arguments[0].get_device()):
        kernel[(programs,)](*arguments, **constants, num_warps=tiles.warps, num_stages=tiles.stages)


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block
