"""Bank conflicts and wasted sectors in the main loop of each default tiling, on the emulator."""

import pytest

pytest.importorskip("triton")

from benchmarks.counts import DTYPES, MATMULS, Call, traffic_of
from tests.combinations import cases
from tests.kernels.planting import planted

pytestmark = pytest.mark.simulated

KINDS = {  # one call for each branch of `tiles.tilings`, and for each alignment
    "long batch": {},
    "short batch": {"n": 100},
    "step": {"rule": "adam"},
    "narrow": {"m": 128},
    "rows of eights": {"d": 1000, "m": 10_008},
    "rows of fours": {"d": 100, "m": 10_004},
    "even rows": {"d": 10, "m": 10_002},
    "odd rows": {"d": 53, "m": 10_001},
    "odd rows in a step": {"d": 53, "m": 10_001, "rule": "adam"},
}

# Over the fewest that hold the same bytes. A row that starts inside a sector touches one more.
MOST_WAVEFRONTS, MOST_SECTORS, MOST_SECTORS_OF_WHOLE_ROWS = 2.0, 2.0, 1.05


def excesses(call, architecture):
    """Return each count that is over its bound."""
    counted, found = traffic_of(call, architecture), {}
    assert set(counted) >= set(MATMULS)
    for kernel, each in counted.items():
        wavefronts, sectors = each.wavefronts, each.sectors
        assert sectors.fewest > 0, kernel
        has_whole_rows = kernel in MATMULS and call.d % 16 == call.m % 16 == 0
        if wavefronts.ratio > MOST_WAVEFRONTS:
            found[kernel, "wavefronts"] = wavefronts.ratio
        if sectors.ratio > (MOST_SECTORS_OF_WHOLE_ROWS if has_whole_rows else MOST_SECTORS):
            found[kernel, "sectors"] = sectors.ratio
    return found


@pytest.mark.parametrize(
    ("architecture", "precision", "k", "kind"),
    cases([86, 90], DTYPES, [1, 10], KINDS, sample=[(90, "tf32", 1, "long batch")]),
)
def test_each_default_tiling_has_few_conflicts_and_little_waste(architecture, precision, k, kind):
    assert excesses(Call(precision, k=k, **KINDS[kind]), architecture) == {}


@pytest.mark.full
def test_a_tf32_operand_that_is_not_transposed_is_over_the_bounds():
    transposed = "rows[:, None] + inputs.to(tl.int64)[None, :] * ar.padded(row_count, 32)"
    with planted("operand", transposed, "ar.offsets(rows, d, inputs)"):
        found = excesses(Call("tf32"), 90)
    assert ("weight_backward_kernel", "wavefronts") in found
