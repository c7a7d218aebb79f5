"""What can be counted in the code that is compiled for an H100, with no GPU. Writes counts.csv.

These are counts, and not times. Each loop of the machine code is weighed by its trips, and every
other instruction counts once, as in a program that also sums the norm.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import pathnet
from benchmarks import absent_card, measure
from benchmarks.machine_code import disassemble, resources
from pathnet.kernels import reference
from pathnet.kernels.triton import launch, path_norm
from pathnet.optim import graph

D, M, SHORT_BATCH, LONG_BATCH = 784, 10_000, 100, 8192
PRODUCTS = "forward_kernel", "weight_backward_kernel", "input_backward_kernel"

# What one multiprocessor of an H100 has, and keeps of shared memory for each resident block.
REGISTERS, SHARED_BYTES, RESERVED_BYTES = 65_536, 233_472, 1024


class Launch(NamedTuple):
    programs: int
    tiles: launch.Tiles
    compiled: Any

    def executed(self) -> Counter[str]:
        """Each instruction that a warp runs, for a kernel whose loops all go over the inputs."""
        code = disassemble(self.compiled.asm["cubin"])
        end = max(index for index, each in enumerate(code) if each.name == "EXIT") + 1
        counts = Counter(map(str, code[:end]))
        for index, each in enumerate(code[:end]):
            if each.target is not None and each.target <= index:
                for repeated in code[each.target : index + 1]:
                    counts[str(repeated)] += launch.blocks(D, self.tiles.depth) - 1
        return counts

    @property
    def full_waits(self) -> int:
        """Those that leave no product in flight."""
        return self.executed()["WARPGROUP.DEPBAR.LE gsb0, 0x0"]

    @property
    def resident_blocks(self) -> int:
        each_thread = 8 * launch.blocks(resources(self.compiled.asm["cubin"]).registers, 8)
        by_registers = REGISTERS // (each_thread * 32 * self.tiles.warps)
        return min(by_registers, SHARED_BYTES // (self.compiled.metadata.shared + RESERVED_BYTES))


@contextmanager
def _launches() -> Iterator[dict[str, Launch]]:
    found = {}

    def compile_only(
        kernel: launch.Kernel, programs: int, tiles: launch.Tiles, *values: Any, **constants: Any
    ) -> None:
        options = kernel.options(tiles, *values, **constants)
        compiled = kernel.jit.warmup(*values, grid=(programs,), **constants, **options)
        found[compiled.name] = Launch(programs, tiles, compiled)

    with (
        absent_card.as_if_on_an_h100(computes=False),
        mock.patch.object(launch.Kernel, "__call__", compile_only),
    ):
        yield found


def layer_launches(n: int, dtype: torch.dtype, backward: bool = True) -> dict[str, Launch]:
    layer, x = pathnet.TwoLayerReLU(D, M, dtype=dtype), torch.empty(n, D, dtype=dtype)
    with _launches() as found:
        y, norm = layer(x.requires_grad_(), return_path_norm=True)
        if backward:
            (y.sum() + norm).backward()
    return found


@launch.kernel("n", "m")
def matmul_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    n: int,
    d: int,
    m: int,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of left @ rightᵀ: the least that a forward could cost."""
    rows, inputs = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.arange(0, DEPTH)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(0, d, DEPTH):
        at, present = rows[:, None] * d + (first + inputs)[None, :], (first + inputs < d)[None, :]
        ours = tl.load(left + at, (rows < m)[:, None] & present, 0.0)
        theirs = tl.load(right + at, (rows < n)[:, None] & present, 0.0)
        total = tl.dot(ours, theirs.T, total)
    inside = (rows < m)[:, None] & (rows < n)[None, :]
    tl.store(out + rows[:, None] * SIDE + rows[None, :], total.to(tl.bfloat16), inside)


def plain_matmul() -> Launch:
    tiles, operand = launch.Tiles(128, 128, 64, 8, 3), torch.empty(128, D, dtype=torch.bfloat16)
    with _launches() as found:
        matmul_kernel(1, tiles, *[operand] * 3, 128, D, 128, SIDE=tiles.rows, DEPTH=tiles.depth)
    found["matmul_kernel"].compiled.module = None  # no card is left to unload it from
    return found["matmul_kernel"]


class Work(TorchDispatchMode):
    """Lists PyTorch's operations, but for views and allocations, and Triton's launches."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.waits: list[str] = []

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def listed(kernel: launch.Kernel, *_: object, **__: object) -> None:
            self.names.append(kernel.jit.__name__)

        def watched(*arguments: object) -> Any:
            with self, mock.patch.object(launch.Kernel, "__call__", listed):
                return function(*arguments)

        return watched

    def __torch_dispatch__(
        self, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        if not function.is_view and "empty" not in name:
            self.names.append(name)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            self.waits.append(name)
        return function(*arguments, **keywords or {})


@contextmanager
def launching_nothing() -> Iterator[absent_card.AbsentCard]:
    """Nor compiling. Only the norm alone has a value, since `fit` stops at one that is NaN."""
    with (
        absent_card.as_if_on_an_h100(computes=False) as card,
        mock.patch.object(launch.Kernel, "__call__"),
        mock.patch.object(path_norm, "path_norm", reference.path_norm),
    ):
        yield card


def graph_nodes(k: int, **options: Any) -> list[str]:
    """What `fit` captures in the CUDA graph of a step."""
    work, layer, x = Work(), pathnet.TwoLayerReLU(8, 500, k), torch.rand(400, 8)
    with (
        launching_nothing() as card,
        mock.patch.object(graph, "capture", work.watching(graph.capture)),
    ):
        pathnet.fit(layer, x, x[:, :k], penalty=1e-3, steps=4, progress=False, **options)
    assert card.captures == 1
    return work.names


def counts() -> Iterator[tuple[str, int]]:
    yield "bfloat16 matmul: instructions for each warp", plain_matmul().executed().total()
    for name in ("bfloat16", "float32"):
        launches = layer_launches(LONG_BATCH, getattr(torch, name))
        forward = launches["forward_kernel"]
        assert (forward.tiles.rows, forward.tiles.columns) == (128, 128)
        yield f"{name} forward: instructions for each warp", forward.executed().total()
        yield f"{name} forward: full waits", forward.full_waits
        for kernel in PRODUCTS:
            used = resources(launches[kernel].compiled.asm["cubin"])
            yield f"{name} {kernel}: registers", used.registers
            yield f"{name} {kernel}: bytes spilled", used.stack_bytes
            yield f"{name} {kernel}: resident blocks", launches[kernel].resident_blocks
        short = layer_launches(SHORT_BATCH, getattr(torch, name), backward=False)
        yield f"{name} forward: programs at n={SHORT_BATCH}", short["forward_kernel"].programs
    yield "graph nodes in a step of the default fit", len(graph_nodes(1))


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    if options.device.type != "cpu":
        raise SystemExit("this benchmark stands in for a GPU, and runs on the CPU")
    print(f"Counts, and not times: compiled for sm_90, at d={D} and m={M:,}")
    rows: Iterator[measure.Row] = ({"what": what, "count": count} for what, count in counts())
    measure.record(options.out / "counts.csv", measure.reported(rows), options.device)


if __name__ == "__main__":
    main()
