"""Each report of the emulator and of the race scan, proved by a planted fault."""

import re

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from benchmarks.machine_code import disassemble, parse
from pathnet.kernels import backends
from pathnet.kernels.contract import Weights
from tests.emulator.memory import Fault
from tests.emulator.ptx import Unsupported
from tests.emulator.races import races
from tests.kernels.offline import compiling, launch_all
from tests.kernels.planting import planted
from tests.oracle import fused, problem, run
from tests.simulated_gpu import emulated

pytestmark = pytest.mark.slow
simulated = pytest.mark.simulated


def replacing(kernel, pattern, replacement):
    def edit(name, text):
        if name == kernel:
            text, count = re.subn(pattern, replacement, text)
            assert count, pattern
        return text

    return edit


STORE, BARRIER = r"(st\.global\S+ \[ %rd\d+ \+ )0 ", r"\bbar(rier)?\.sync\s+0;"
FIRST_WARP_ONLY = "{ .reg .pred %early; setp.lt.u32 %early, %tid.x, 32; @%early bar.sync 0; }"
IN_THE_FORWARD = {
    "out of bounds: byte \\d+ of (partial|saved)": (STORE, r"\g<1>65536 "),
    "out of bounds: byte \\d+ of shared": (r"\bglobal_smem;", "200000;"),
    "misaligned": (STORE, r"\g<1>2 "),
    "unwritten bytes of partial": (r"(@\S+ )?st\.global[^;]*;", ""),
    "unwritten bytes of shared": (r"(@\S+ )?cp\.async\.c[ag][^;]*;", ""),
    "missing barrier": (BARRIER, ""),
    "missing wait: .* cp.async": (r"cp\.async\.wait_group[^;]*;", ""),
    "missing wait: .* wgmma": (r"wgmma\.wait_group[^;]*;", ""),
    "missing fence: no wgmma.fence": (r"wgmma\.fence[^;]*;", ""),
    "missing fence: a wgmma reads a store": (r"fence\.proxy[^;]*;", ""),
    "only some threads arrive": (BARRIER, FIRST_WARP_ONLY),
}


def forward_with(pattern, replacement):
    edit = replacing("forward_kernel", pattern, replacement)
    with emulated(90, edit), pathnet.use_route("mask", "large"):
        run(fused, *problem(131, 144, 144, dtype=torch.bfloat16, device="cuda"))


@simulated
@pytest.mark.parametrize("report", IN_THE_FORWARD)
def test_a_fault_is_reported(report):
    with pytest.raises(Fault, match=report):
        forward_with(*IN_THE_FORWARD[report])


@simulated
@pytest.mark.parametrize(
    ("planted_text", "report"),
    [("popc.b32 %r1, %r1;", "unknown instruction"), ("add.sat.s32 %r1, %r1, 1;", "modifier .sat")],
)
def test_what_is_unknown_is_refused(planted_text, report):
    with pytest.raises(Unsupported, match=report):
        forward_with(r"\bret;", f"ret; {planted_text}")  # where it would not even run


@simulated
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_two_blocks_that_update_one_place_are_a_race(backend):
    def add_subgradient():
        weights = Weights(*problem(1, 300, 17, 40, device="cuda")[0][1:])
        grad_norm, out = torch.tensor(0.3, device="cuda"), weights.map(torch.clone)
        backends.load(backend).neurons.path_norm_backward(weights, 1, grad_norm, out, True)

    edit = replacing("subgradient_kernel", r"%ctaid\.x", "0")
    with pytest.raises(Fault, match="another block's write"), emulated(90, edit):
        add_subgradient()


MATMUL = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;"
WAIT, WAIT_BUT_FOR_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, {count:#x} ;" for count in (0, 1))


@pytest.mark.parametrize(
    ("lines", "offenders"),
    [
        ([MATMUL, WAIT, "MOV R4, RZ ;", "FADD R0, R24, R24 ;"], []),
        ([MATMUL, "MOV R8, R4 ;", "MOV R32, RZ ;", WAIT], []),
        ([MATMUL, "MOV R7, RZ ;", WAIT], ["MOV"]),
        ([MATMUL, "LDS.64 R3, [R0] ;", WAIT], ["LDS.64"]),
        ([MATMUL, "FADD R0, R31, R0 ;", WAIT], ["FADD"]),
        ([MATMUL, f"@P0 {WAIT}", "MOV R4, RZ ;", WAIT], ["MOV"]),
        ([MATMUL, "@P0 BRA `(.L_1) ;", WAIT, ".L_1:", "MOV R4, RZ ;", WAIT], ["MOV"]),
        ([".L_1:", "MOV R5, R0 ;", MATMUL, WAIT, "@P0 BRA `(.L_1) ;"], []),
        ([".L_1:", "MOV R5, R0 ;", MATMUL, WAIT_BUT_FOR_ONE, "@P0 BRA `(.L_1) ;", WAIT], ["MOV"]),
    ],
)
def test_the_scan_follows_every_path(lines, offenders):
    found = races(parse("\n".join([*lines, "EXIT ;"])))
    assert [line.split()[0] for line in found] == offenders


def test_the_scan_finds_a_matmul_that_is_left_in_flight():
    with planted("arithmetic", "total = waited_for(total)", "pass"), compiling(90) as kernels:
        launch_all(256, 784, 10_000, 1, torch.float32, tf32=True, rules=["store"])
    racing = {kernel.name for kernel in kernels if races(disassemble(kernel.asm["cubin"]))}
    assert "input_backward_kernel" in racing
