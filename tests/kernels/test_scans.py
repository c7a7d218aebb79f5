"""The emulator's counts of memory traffic, and the scan for unwritten registers, on known cases."""

import numpy as np
import pytest

pytest.importorskip("triton")

from benchmarks.machine_code import parse
from tests.emulator import traffic
from tests.emulator.unwritten import unwritten_reads

LANES = np.arange(32)


@pytest.mark.parametrize(
    ("addresses", "size", "expected"),
    [
        (4 * LANES, 4, (1, 1)),
        (0 * LANES, 4, (1, 1)),  # a broadcast
        (2 * LANES, 2, (1, 1)),  # two lanes in each word
        (8 * LANES, 4, (2, 1)),
        (128 * LANES, 4, (32, 1)),  # a column of a tile
        (132 * LANES, 4, (1, 1)),  # the same, padded
        (8 * LANES, 8, (2, 2)),
        (16 * LANES, 16, (4, 4)),
        (128 * LANES, 16, (32, 4)),
        (128 * LANES + 16 * (LANES % 8), 16, (4, 4)),  # the same, swizzled
    ],
)
def test_bank_conflicts(addresses, size, expected):
    assert traffic.wavefronts(LANES, addresses, size) == expected
    two_warps = np.arange(64), np.concatenate([addresses, addresses + 4096])
    assert traffic.wavefronts(*two_warps, size) == (2 * expected[0], 2 * expected[1])


@pytest.mark.parametrize(
    ("addresses", "size", "expected"),
    [
        (4 * LANES, 4, (4, 4)),
        (4 * LANES + 4, 4, (5, 4)),
        (0 * LANES, 4, (1, 1)),
        (16 * LANES, 16, (16, 16)),
        (1024 * LANES, 4, (32, 4)),
    ],
)
def test_wasted_sectors(addresses, size, expected):
    assert traffic.sectors(LANES, addresses, size) == expected


SET_RIGHT = "ULDC.64 UR6, c[0x0][0x208] ;"
FROM_REGISTERS = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;"
FROM_SHARED = "HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0 ;"


@pytest.mark.parametrize(
    ("lines", "offenders"),
    [
        ([SET_RIGHT, FROM_REGISTERS], []),
        ([SET_RIGHT, FROM_SHARED], ["HGMMA"]),
        ([SET_RIGHT, "R2UR UR4, R0 ;", "UMOV UR5, 0x40 ;", FROM_SHARED], []),
        (["UMOV UR6, 0x1 ;", FROM_REGISTERS], ["HGMMA"]),
        (["UMOV UR6, 0x1 ;", "LDG.E R0, desc[UR6][R2.64] ;"], ["LDG"]),
        (["UIADD3 UR4, UR4, 0x1, URZ ;"], ["UIADD3"]),
        ([SET_RIGHT, "UISETP.NE.AND UP0, UPT, UR6, UR8, UPT ;"], ["UISETP"]),
        (["@P0 BRA `(.L_1) ;", SET_RIGHT, ".L_1:", FROM_REGISTERS], ["HGMMA"]),
        ([".L_1:", FROM_REGISTERS, SET_RIGHT, "@P0 BRA `(.L_1) ;"], ["HGMMA"]),
        ([SET_RIGHT, ".L_1:", FROM_REGISTERS, "@P0 BRA `(.L_1) ;"], []),
    ],
)
def test_the_scan_for_unwritten_registers_follows_every_path(lines, offenders):
    found = unwritten_reads(parse("\n".join([*lines, "EXIT ;"])))
    assert [line.split()[0].partition(".")[0] for line in found] == offenders
