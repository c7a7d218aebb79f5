"""What can be counted in the code that is compiled for an H100, with no GPU. Writes counts.csv.

These are counts, and not times. The script runs on the simulated GPU. Each loop of the machine code
is weighed by its trips, and every other instruction counts once, as in a program that also sums the
norm. Bank conflicts and sectors come from the addresses that the emulator sees in the main loops.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton.language as tl

import pathnet
from benchmarks import measure
from benchmarks.machine_code import disassemble, resources
from pathnet.kernels import passes
from pathnet.kernels.contract import Request, RuleName, Weights
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.backend import BACKEND
from tests import simulated_gpu
from tests.emulator import traffic

D, M, SHORT_BATCH, LONG_BATCH = 784, 10_000, 100, 8192
ARCHITECTURE = 90
MATMULS = "forward_kernel", "weight_backward_kernel", "input_backward_kernel"
DTYPES = {  # those of x and of the weights, in each precision
    "float32": (torch.float32, torch.float32),
    "tf32": (torch.float32, torch.float32),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "autocast": (torch.bfloat16, torch.float32),
}
PLAIN_MATMUL = launch.Config(128, 128, 64, 8, 3)

# What one multiprocessor of an H100 has, and keeps of shared memory for each resident block.
REGISTERS, SHARED_BYTES, RESERVED_BYTES = 65_536, 233_472, 1024


class Call(NamedTuple):
    """A forward and backward with the norm and every gradient, on the default tiles."""

    precision: str
    n: int = LONG_BATCH
    d: int = D
    m: int = M
    k: int = 1
    rule: RuleName = "store"  # whose tiles it takes. It always stores its gradients.

    def __str__(self) -> str:
        return f"{self.precision}, n={self.n}, d={self.d}, m={self.m}, k={self.k}"

    def request(self) -> Request:
        dtype, weight_dtype = DTYPES[self.precision]
        device = torch.device("cuda", torch.cuda.current_device())
        sizes, tf32 = (self.n, self.d, self.m, self.k), self.precision == "tf32"
        return Request(device, dtype, (weight_dtype,) * 4, *sizes, 1, (True,) * 5, self.rule, tf32)

    def tiling(self) -> Any:
        return self._route().tilings(self.request())["default"]

    def run(self, n: int, d: int, m: int, backward: bool = True) -> None:
        """Run this call's kernels on tensors of these sizes."""
        (dtype, weight_dtype), k = DTYPES[self.precision], self.k
        route = self._route().make(self.request(), self.tiling())
        x, grad_y = (torch.ones(n, size, dtype=dtype, device="cuda") for size in (d, k))
        shapes = (m, d), (m,), (k, m), (k,)
        weights = Weights._make(torch.ones(s, dtype=weight_dtype, device="cuda") for s in shapes)
        _, norm, saved = passes.forward(route, None, x, weights)
        if backward:
            passes.backward(route, None, x, weights, saved, grad_y, norm, (True,) * 5)

    def _route(self) -> Any:
        return BACKEND.routes["mask" if self.k == 1 else "dense"]


def launches_of(call: Call, backward: bool = True) -> dict[str, Any]:
    """Return the simulated GPU's record of each launch, by its kernel's name."""
    with simulated_gpu.compiling(ARCHITECTURE), simulated_gpu.counting() as counts:
        call.run(call.n, call.d, call.m, backward)
    return {each.name: each for each in counts.launches}


def traffic_of(call: Call, architecture: int = ARCHITECTURE) -> dict[str, traffic.Traffic]:
    """Return the accesses of each main loop, on small tensors whose rows are aligned alike.

    Each kernel is counted in a run that makes its own loop longer than its pipeline. Otherwise all
    of its copies would start before the loop.
    """
    d, m = (size % 16 or 16 for size in (call.d, call.m))
    runs = {
        ("forward_kernel",): (64, 368 + d, 48 + m),
        ("weight_backward_kernel", "hidden_backward_kernel"): (256, 48 + d, 48 + m),
        ("input_backward_kernel",): (64, 48 + d, 240 + m),
    }
    found: dict[str, traffic.Traffic] = {}
    for kernels, sizes in runs.items():
        with simulated_gpu.emulated(architecture), traffic.counting() as counted:
            call.run(*sizes, backward="forward_kernel" not in kernels)
        found |= {kernel: counted[kernel] for kernel in kernels if kernel in counted}
    return found


def executed(compiled: Any, depth: int) -> Counter[str]:
    """Count each instruction that a warp runs, in a kernel whose loops all go over the inputs."""
    code = disassemble(compiled.asm["cubin"])
    end = max(index for index, each in enumerate(code) if each.name == "EXIT") + 1
    counts = Counter(map(str, code[:end]))
    for index, each in enumerate(code[:end]):
        if each.target is not None and each.target <= index:
            for repeated in code[each.target : index + 1]:
                counts[str(repeated)] += launch.blocks(D, depth) - 1
    return counts


def resident_blocks(compiled: Any) -> int:
    each_thread = 8 * launch.blocks(resources(compiled.asm["cubin"]).registers, 8)
    by_registers = REGISTERS // (each_thread * 32 * compiled.metadata.num_warps)
    return min(by_registers, SHARED_BYTES // (compiled.metadata.shared + RESERVED_BYTES))


@launch.Kernel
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
    d = d // 8 * 8
    rows, inputs = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.arange(0, DEPTH)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(0, d, DEPTH):
        at, present = rows[:, None] * d + (first + inputs)[None, :], (first + inputs < d)[None, :]
        ours = tl.load(left + at, (rows < m)[:, None] & present, 0.0)
        theirs = tl.load(right + at, (rows < n)[:, None] & present, 0.0)
        total = tl.dot(ours, theirs.T, total)
    inside = (rows < m)[:, None] & (rows < n)[None, :]
    tl.store(out + rows[:, None] * SIDE + rows[None, :], total.to(tl.bfloat16), inside)


def plain_matmul() -> Any:
    side, _, depth, *_ = PLAIN_MATMUL
    arguments = *[launch.Pointer(0, torch.bfloat16)] * 3, side, D, side
    constants = {"SIDE": side, "DEPTH": depth}
    return matmul_kernel.compile(0, PLAIN_MATMUL, arguments, constants).compiled


def graph_nodes(k: int, loss: str) -> list[str]:
    """Return the launches that `fit` captures in the CUDA graph of a step."""
    layer, x = pathnet.TwoLayerReLU(8, 32, k, device="cuda"), torch.rand(64, 8, device="cuda")
    target = (x[:, 0] > 0.5).float() if k == 1 else (x[:, 0] * k).long()
    with pathnet.use_backend("triton"), simulated_gpu.counting() as counts:
        pathnet.fit(layer, x, target, loss=loss, penalty=1e-3, steps=4, progress=False)
    assert counts.captures == 1
    return counts.captured


def of_the_machine_code() -> Iterator[tuple[str, float]]:
    plain = executed(plain_matmul(), PLAIN_MATMUL.depth)
    yield "bfloat16 matmul: instructions for each warp", plain.total()
    for name in ("bfloat16", "float32"):
        launches, config = launches_of(Call(name)), Call(name).tiling().forward
        assert config[:2] == PLAIN_MATMUL[:2]
        forward = executed(launches["forward_kernel"].compiled, config.depth)
        yield f"{name} forward: instructions for each warp", forward.total()
        yield f"{name} forward: full waits", forward["WARPGROUP.DEPBAR.LE gsb0, 0x0"]
        for kernel in MATMULS:
            used = resources(launches[kernel].compiled.asm["cubin"])
            yield f"{name} {kernel}: registers", used.registers
            yield f"{name} {kernel}: bytes spilled", used.stack_bytes
            yield f"{name} {kernel}: resident blocks", resident_blocks(launches[kernel].compiled)
        short = launches_of(Call(name, SHORT_BATCH), backward=False)["forward_kernel"]
        yield f"{name} forward: programs at n={SHORT_BATCH}", short.blocks


def of_the_main_loops(quick: bool) -> Iterator[tuple[str, float]]:
    calls = [Call(name, k=k) for name in ("float32", "tf32", "bfloat16") for k in (1, 10)]
    calls.append(Call("bfloat16", d=1000))
    for call in calls[-1:] if quick else calls:
        for kernel, found in traffic_of(call).items():
            what = f"{call}, {kernel}"
            yield f"{what}: shared memory's wavefronts over the fewest", found.wavefronts.ratio
            yield f"{what}: sectors over the fewest", found.sectors.ratio
            yield f"{what}: bytes in each global access", found.bytes_per_access


def counts(quick: bool) -> Iterator[tuple[str, float]]:
    yield from of_the_machine_code()
    yield from of_the_main_loops(quick)
    for k, loss in (1, "squared"), (10, "cross_entropy"):
        with simulated_gpu.emulated(ARCHITECTURE):
            nodes = graph_nodes(k, loss)
        yield f"graph nodes in a step of the default fit, k={k}", len(nodes)


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    if options.device.type != "cpu":
        raise SystemExit(f"--device must be cpu, got {options.device}: this simulates its own GPU")
    if not simulated_gpu.GPUS:
        flags = ["--out", str(options.out.absolute()), *(["--quick"] if options.quick else [])]
        os.chdir(Path(__file__).parents[1])
        command = ["-m", "tests.simulated_gpu", "--emulate", "-m", "benchmarks.counts", *flags]
        os.execv(sys.executable, [sys.executable, *command])
    print(f"Counts, and not times: compiled for sm_{ARCHITECTURE}, at d={D} and m={M:,}")
    rows = ({"what": what, "count": count} for what, count in counts(options.quick))
    measure.record(options.out / "counts.csv", measure.reported(rows), options.device)


if __name__ == "__main__":
    main()
