"""The choices that `tune` has measured, and their cache on disk.

Format 1 is JSON: {"format": 1, "machines": {device: {versions: {shape class: [route, tiling]}}}}.
An entry holds for the versions that it was measured with. What cannot be read counts as absent.
"""

import functools
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from pathnet.kernels import backends, native
from pathnet.kernels.contract import Request

FORMAT = 1

Entry = tuple[str, str | None]
Key = tuple[str, str, str]

entries_of_this_process: dict[Key, Entry] = {}
"""These hold even if the cache cannot be written."""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("PATHNET_CACHE") or Path(base, "pathnet"))


def path() -> Path:
    return cache_folder() / f"tuned-{FORMAT}.json"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def key(request: Request) -> Key:
    """Return the device, the versions and the shape class, whose sizes span a factor of two."""
    device = hardware(request.device)
    versions = f"torch {torch.__version__}, kernels {native.ABI_VERSION}"
    if request.device.type == "cuda":
        versions += f", triton {backends.triton_version()}"
    else:
        cache = torch.cpu.get_capabilities().get("l2_cache_size", 0) // 1024
        device += f", {cache} KiB of L2, {torch.get_num_threads()} threads"
        versions += f", {os.environ.get('PATHNET_CPU_ISA') or 'widest'} build"
    sizes = zip("ndmk", (request.n or 0, request.d, request.m, request.k), strict=True)
    tf32 = request.tf32 and request.device.type == "cuda"
    parts = [
        *(f"{name}<={1 << (size - 1).bit_length()}" for name, size in sizes),
        f"{'tf32' if tf32 else request.dtype} on {request.weight_dtypes[0]}",
        "inference" if not request.training else "training" if request.rule == "store" else "step",
    ]
    traits = {
        f"power {request.power}": request.power > 1,
        "with norm": request.order > 0,
        "with input gradient": request.needs_grad[0],
        "ragged": request.d % 16 != 0,
    }
    parts += [trait for trait, applies in traits.items() if applies]
    return device, versions, ", ".join(parts).replace("torch.", "")


def read(file: Path) -> dict[Key, Entry]:
    try:
        content = json.loads(file.read_bytes())
        return {
            (device, versions, shape): (route, tiling)
            for device, builds in (
                content["machines"] if content["format"] == FORMAT else {}
            ).items()
            for versions, shapes in builds.items()
            for shape, (route, tiling) in shapes.items()
            if isinstance(route, str) and isinstance(tiling, str | None)
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def encode(entries: dict[Key, Entry]) -> bytes:
    machines: dict[str, Any] = {}
    for (device, versions, shape), entry in entries.items():
        machines.setdefault(device, {}).setdefault(versions, {})[shape] = entry
    return json.dumps({"format": FORMAT, "machines": machines}, indent=1, sort_keys=True).encode()


_stored = functools.cache(read)
"""A file is read once, so that no other process can change this one's plans under way."""


def look_up(request: Request) -> Entry | None:
    stored = _stored(path())
    if request.n is None or not (stored or entries_of_this_process):
        return None
    own = key(request)
    return entries_of_this_process.get(own) or stored.get(own)
