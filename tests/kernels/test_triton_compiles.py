"""What the Triton kernels compile to, for each GPU that they must fit."""

import re

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.machine_code import disassemble, resources
from pathnet.kernels.triton import path_norm
from tests.combinations import cases
from tests.emulator.races import races
from tests.emulator.unwritten import unwritten_reads
from tests.kernels.offline import SHARED_BYTES, compiling, launch_all

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MATMULS = {"forward_kernel", "weight_backward_kernel", "input_backward_kernel"}


def matrix_instructions(kernel):
    return set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", kernel.asm["ptx"]))


def assert_fits(architecture, d, m, k, *dtypes, n=100, order=1, **options):
    with compiling(architecture) as kernels:
        weights = launch_all(n, d, m, k, *dtypes, order=order, **options)
        path_norm.path_norm_backward(
            weights, order, path_norm.path_norm(weights, order), weights, True
        )
    assert {kernel.name for kernel in kernels} >= MATMULS
    for kernel in {kernel.hash: kernel for kernel in kernels}.values():
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], kernel.name
        used = resources(kernel.asm["cubin"])
        assert used.stack_bytes == 0, (kernel.name, used)
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
        if kernel.name in MATMULS:
            kind = {90: "wgmma", 100: "tcgen05"}.get(architecture, "mma.sync")
            assert any(i.startswith(kind) for i in matrix_instructions(kernel)), kernel.name
        if "wgmma" in kernel.asm["ptx"]:
            code = disassemble(kernel.asm["cubin"])
            assert races(code) == unwritten_reads(code) == [], kernel.name


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(80, marks=pytest.mark.full), pytest.param(86, marks=pytest.mark.slow), 90],
)
@pytest.mark.parametrize(
    ("k", "dtype"),
    [(1, F32), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, BF16), (10, F32)])],
    ids=str,
)
def test_the_papers_shapes_fit(architecture, k, dtype):
    for d in (784, 3072):
        assert_fits(architecture, d, 10_000, k, dtype)


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.slow
def test_a_backward_that_is_split_over_samples_fits(k):
    assert_fits(90, 64, 128, k, F32, n=60_000, order=2, rules=["store", "momentum"])


LAYERS = [(784, 10_000), (100, 10_004), (784, 10_001), (53, 10_001), (784, 128), (53, 201), (1, 1)]
PRECISIONS = {  # the dtypes of x and of the weights
    "float32": (F32, F32),
    "tf32": (F32, F32),
    "float16": (F16, F16),
    "bfloat16": (BF16, BF16),
    "autocast": (BF16, F32),
}


@pytest.mark.parametrize(
    ("architecture", "layer", "k", "precision"),
    cases(SHARED_BYTES, LAYERS, (1, 10), PRECISIONS, sample=[]),
    ids=str,
)
def test_every_configuration_fits(architecture, layer, k, precision):
    assert_fits(architecture, *layer, k, *PRECISIONS[precision], n=1000, tf32=precision == "tf32")


VARIANTS = {  # at the paper's batch
    "candidates": (F32, {"tilings": None}),
    "sgd": (F32, {"order": 2, "rules": ["store", "sgd", "momentum"]}),
    "centred": (F32, {"rules": ["store", "centred"]}),
    "tf32": (F32, {"tf32": True}),
    "bfloat16": (BF16, {}),
}


@pytest.mark.parametrize(
    ("architecture", "k", "variant"), cases(SHARED_BYTES, (1, 10), VARIANTS, sample=[])
)
def test_every_candidate_and_rule_fits(architecture, k, variant):
    dtype, options = VARIANTS[variant]
    assert_fits(architecture, 784, 10_000, k, dtype, **options)


@pytest.mark.parametrize(("only", "order", "k"), cases(range(5), (0, 1), (1, 10), sample=[]))
def test_each_gradient_compiles_alone(only, order, k):
    rules = ["store", "adam"] if order else ["store"]  # a step always has its norm
    with compiling(86) as kernels:
        launch_all(
            100, 784, 10_000, k, F32, None, [i == only for i in range(5)], order, rules=rules
        )
    assert all(kernel.metadata.shared <= SHARED_BYTES[86] for kernel in kernels)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.slow
def test_tf32_runs_only_when_it_is_allowed(tf32):
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, 1, F32, tf32=tf32, rules=["store"])
    matmuls = [kernel for kernel in kernels if kernel.name in MATMULS]
    assert {any(".tf32." in i for i in matrix_instructions(each)) for each in matmuls} == {tf32}


def matmul_launches(n, d, k, dtype, **options):
    """Each matmul's launch on an H100, by its kernel's name."""
    with compiling(90) as kernels:
        launch_all(n, d, 10_000, k, dtype, rules=["store"], **options)
    return {
        each.code.compiled.name: each
        for each in kernels.launches
        if each.code.compiled.name in MATMULS
    }


def main_loop(kernel):
    code = disassemble(kernel.asm["cubin"])
    branches = [(each.target, at) for at, each in enumerate(code) if each.target is not None]
    loops = [code[start:end] for start, end in branches if start < end]
    return next(loop for loop in loops if any(each.name == "HGMMA" for each in loop))


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 10])
def test_two_large_bfloat16_programs_fit_on_a_multiprocessor(k):
    for each in matmul_launches(8192, 784, k, BF16).values():
        assert each.config[:2] == (128, 128)
        used = resources(each.code.compiled.asm["cubin"])
        assert used.stack_bytes == 0
        assert 2 * used.registers * 32 * each.config.warps <= 65_536
        assert 2 * (each.code.compiled.metadata.shared + 1024) <= 233_472


@pytest.mark.parametrize(
    ("d", "k", "dtype", "tf32"),
    [
        pytest.param(1000, 1, BF16, False, marks=pytest.mark.slow),
        pytest.param(1000, 10, BF16, False, marks=pytest.mark.slow),
        pytest.param(784, 1, F32, True, marks=pytest.mark.slow),
        pytest.param(784, 10, F32, True, marks=pytest.mark.full),
        pytest.param(100, 1, F32, False, marks=pytest.mark.full),
        pytest.param(100, 10, F32, False, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_large_tiles_copy_aligned_rows_16_bytes_at_a_time(d, k, dtype, tf32):
    for name, each in matmul_launches(8192, d, k, dtype, tf32=tf32).items():
        loop = main_loop(each.code.compiled)
        narrow = [i for i in loop if i.name in ("LDG", "LDGSTS") and ".128" not in i.opcode]
        assert each.config[:2] == (128, 128), name
        # The mask route also loads g with its bits or a, and up to four words of the mask.
        assert len(narrow) <= (0 if k > 1 or name == "forward_kernel" else 5), name


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.slow)], ids=str)
def test_the_papers_batch_fills_the_gpu(dtype):
    assert matmul_launches(100, 784, 1, dtype)["forward_kernel"].programs >= 0.9 * 132


def test_the_overlapped_forward_leaves_matmuls_in_flight():
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, 1, F32, rules=["store"], tilings=["overlapped"])
    (forward,) = (kernel for kernel in kernels if kernel.name == "forward_kernel")
    assert resources(forward.asm["cubin"]).stack_bytes == 0
    assert re.search(r"wgmma\.wait_group\.sync\.aligned\s+[1-9]", forward.asm["ptx"])


@pytest.mark.parametrize(("k", "dtype"), [(1, F32), (1, BF16), (10, F32)], ids=str)
def test_all_batch_sizes_share_their_kernels_but_for_one_forward(k, dtype):
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, k, dtype)
        first = {kernel.hash for kernel in kernels}
        for n in (1, 16, 17, 4096, 220_000):
            launch_all(n, 784, 10_000, k, dtype)
    later = {kernel.hash: kernel.name for kernel in kernels if kernel.hash not in first}
    assert list(later.values()) == ["forward_kernel"]


def test_no_matmul_runs_for_a_gradient_that_is_not_needed():
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, 1, F32, None, (False, False, True, False, True))
    assert {kernel.name for kernel in kernels if matrix_instructions(kernel)} == {"forward_kernel"}


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.slow
def test_a_long_batch_fills_the_gpu(k):
    with compiling(90) as kernels:
        launch_all(60_000, 64, 128, k, F32, order=2, rules=["store"])
    over_samples = {"weight_backward_kernel", "hidden_backward_kernel"}
    assert min(e.programs for e in kernels.launches if e.code.compiled.name in over_samples) >= 100
