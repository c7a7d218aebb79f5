"""What the streamed route's Triton kernel compiles to, and that code on the emulator."""

import re

import pytest

pytest.importorskip("triton")

import pathnet
from benchmarks.machine_code import disassemble, resources
from pathnet.kernels.planning import first_use
from pathnet.kernels.triton.streamed import pair_sum as kernel
from tests.combinations import cases
from tests.emulator.races import races
from tests.emulator.unwritten import unwritten_reads
from tests.kernels.offline import SHARED_BYTES, compiling
from tests.kernels.test_emulated import ARCHITECTURES
from tests.kernels.test_pair_sum import DTYPES, assert_exact, assert_sees_the_same_kink, operands
from tests.oracle import problem
from tests.pathnet.test_derivatives import assert_three_orders
from tests.simulated_gpu import emulated

F32, F64 = DTYPES
D = kernel.MOST_FEATURES - 1
VARIANTS = {  # the power, the factors' widths and the outputs
    "layer": (2, [3], 1),
    "mask": (0, [3, 2], 3),
    "single": (4, [1], 1),
    "ten inputs": (1, [11, 10], 11),
    "many factors": (2, [9] * 8, 1),
    "widest": (1, [D + 1, D + 1, D], D + 1),
}


@pytest.mark.parametrize(
    ("architecture", "variant", "dtype"),
    cases(SHARED_BYTES, VARIANTS, DTYPES, sample=[(90, "mask", F32), (90, "widest", F64)]),
    ids=str,
)
def test_it_stays_in_registers_and_has_no_race(architecture, variant, dtype):
    power, widths, outputs = VARIANTS[variant]
    with compiling(architecture) as launched:
        for rows, terms in (1, 1), (2048, 10_000), (10_000, 2**30):
            kernel.pair_sum(power, *operands(rows, terms, widths, outputs, dtype, "meta"))
    (code,) = {each.hash: each for each in launched}.values()
    assert resources(code.asm["cubin"]).stack_bytes == 0
    assert not re.search(r"\b(atom|red)\.", code.asm["ptx"])
    if architecture == 90:
        instructions = disassemble(code.asm["cubin"])
        assert races(instructions) == unwritten_reads(instructions) == []


@pytest.mark.parametrize(
    ("architecture", "variant", "dtype"),
    cases(ARCHITECTURES, VARIANTS, DTYPES, sample=[(90, "mask", F32), (90, "layer", F64)]),
    ids=str,
)
@pytest.mark.simulated
def test_it_passes_its_check_on_the_emulator(architecture, variant, dtype, unchecked_kernels):
    power, widths, outputs = VARIANTS[variant]
    with emulated(architecture, checks=True) as launched:
        assert_exact(
            first_use.CheckedPairSum(kernel.pair_sum), power, 3, 5, widths, outputs, dtype, "cuda"
        )
    assert list(first_use.faults.values()) == [None]
    assert [each.hash for each in launched] == [launched[0].hash] * 2


@pytest.mark.parametrize(
    ("architecture", "dtype"), cases(ARCHITECTURES, DTYPES, sample=[]), ids=str
)
@pytest.mark.simulated
def test_both_sides_see_the_same_kink(architecture, dtype):
    with emulated(architecture):
        assert_sees_the_same_kink(kernel.pair_sum, dtype, "cuda", 9, 11)


@pytest.mark.parametrize(
    ("architecture", "k", "power", "dtype"),
    cases([86, 90], [1, 2], [1, 3], DTYPES, sample=[]),
    ids=str,
)
@pytest.mark.simulated
def test_three_orders_on_the_emulator(architecture, k, power, dtype):
    with emulated(architecture) as launched, pathnet.use_route("streamed"):
        assert_three_orders(problem(9, 2, 11, k, dtype=dtype, device="cuda")[0], power=power)
    assert "pair_sum_kernel" in {each.name for each in launched}
