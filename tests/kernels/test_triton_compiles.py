"""What the Triton kernels compile to, for each card that they must fit."""

import itertools
import re

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from benchmarks import absent_card, counts, host
from benchmarks.absent_card import SHARED_BYTES
from benchmarks.machine_code import disassemble, resources
from pathnet.kernels.triton import path_norm
from tests.emulator.races import races
from tests.kernels.offline import compiling, launch_all

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PRODUCTS = {"forward_kernel", "weight_backward_kernel", "input_backward_kernel"}


def matrix_instructions(kernel):
    return set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", kernel.asm["ptx"]))


def assert_fits(architecture, d, m, k, *dtypes, n=100, order=1, **options):
    with compiling(architecture) as kernels:
        weights = launch_all(n, d, m, k, *dtypes, order=order, **options)
        path_norm.path_norm_backward(
            weights, order, path_norm.path_norm(weights, order), weights, True
        )
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    for kernel in {kernel.hash: kernel for kernel in kernels}.values():
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], kernel.name
        used = resources(kernel.asm["cubin"])
        assert used.stack_bytes == 0, (kernel.name, used)
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
        if kernel.name in PRODUCTS:
            kind = {90: "wgmma", 100: "tcgen05"}.get(architecture, "mma.sync")
            assert any(i.startswith(kind) for i in matrix_instructions(kernel)), kernel.name
        if "wgmma" in kernel.asm["ptx"]:
            assert races(disassemble(kernel.asm["cubin"])) == [], kernel.name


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


LAYERS = [(784, 10_000), (784, 10_001), (53, 10_001), (784, 128), (53, 201), (1, 1)]


@pytest.mark.full
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize(("layer", "k"), list(itertools.product(LAYERS, (1, 10))), ids=str)
def test_every_configuration_fits(architecture, layer, k):
    for dtypes in [(F32, F32), (F16, F16), (BF16, BF16), (BF16, F32)]:
        assert_fits(architecture, *layer, k, *dtypes, n=1000, tf32=dtypes[0] == F32)
    assert_fits(architecture, *layer, k, F32, n=1000)


@pytest.mark.full
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize("k", [1, 10])
def test_every_candidate_and_rule_fits(architecture, k):
    assert_fits(architecture, 784, 10_000, k, F32, tilings=None)
    assert_fits(architecture, 784, 10_000, k, F32, order=2, rules=["store", "sgd", "momentum"])
    assert_fits(architecture, 784, 10_000, k, F32, rules=["store", "centred"])
    for dtype in (F32, BF16):  # at the paper's batch
        assert_fits(architecture, 784, 10_000, k, dtype, tf32=dtype == F32)


@pytest.mark.full
@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("only", range(5))
def test_each_gradient_compiles_alone(only, order, k):
    with compiling(86) as kernels:
        launch_all(100, 784, 10_000, k, F32, None, [i == only for i in range(5)], order)
    assert all(kernel.metadata.shared <= SHARED_BYTES[86] for kernel in kernels)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.slow
def test_tf32_runs_only_when_it_is_allowed(tf32):
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, 1, F32, tf32=tf32, rules=["store"])
    products = [kernel for kernel in kernels if kernel.name in PRODUCTS]
    assert {any(".tf32." in i for i in matrix_instructions(each)) for each in products} == {tf32}


@pytest.mark.slow
def test_two_bfloat16_programs_share_a_multiprocessor():
    launches = counts.layer_launches(counts.LONG_BATCH, BF16)
    assert [launches[name].resident_blocks for name in PRODUCTS] == [2, 2, 2]


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.slow)], ids=str)
def test_the_papers_batch_fills_the_card(dtype):
    assert counts.layer_launches(100, dtype, backward=False)["forward_kernel"].programs >= 0.9 * 132


def test_the_overlapped_forward_leaves_products_in_flight():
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
    assert list(later.values()) == ["forward_kernel"] * (k == 1)


def test_no_product_runs_for_a_gradient_that_is_not_wanted():
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, 1, F32, None, (False, False, True, False, True))
    assert {kernel.name for kernel in kernels if matrix_instructions(kernel)} == {"forward_kernel"}


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.slow
def test_a_long_batch_fills_the_card(k):
    assert host.backward_programs(60_000, 64, 128, k) >= 100


def test_a_prepared_launch_is_the_one_that_triton_would_make():
    """The same code, grid and arguments, also for a pointer or a size of another kind."""
    launches = []

    def record(*arguments):
        flat = [*arguments[:-1], *arguments[-1]] if isinstance(arguments[-1], tuple) else arguments
        numbers = [a.data_ptr() if torch.is_tensor(a) else a for a in flat]
        launches.append([a for a in numbers if isinstance(a, int)])

    room, masses = torch.ones(2000), torch.empty(40)
    calls = [
        (room[start:][: m * d], m, d)
        for start, m, d in [(0, 9, 16), (0, 32, 16), (1, 9, 16), (0, 9, 17)]
    ]
    with absent_card.as_if_on_an_h100(False, record):
        for prepared in (False, True, True):
            for rows, m, d in calls:
                if not prepared:
                    path_norm.masses_kernel._compiled.clear()
                weights = pathnet.kernels.contract.Weights(
                    rows.view(m, d), None, room[:m][None], None
                )
                path_norm._launch(path_norm.masses_kernel, weights, masses, ORDER=1)
        assert len(path_norm.masses_kernel._compiled) == 3
    assert launches[:4] == launches[8:]


def test_the_first_use_check_compiles_the_very_kernels_of_the_call():
    x = torch.randn(600, 400, requires_grad=True)
    with absent_card.as_if_on_an_h100(computes=True) as card:
        for layer in (pathnet.TwoLayerReLU(400, 3001), pathnet.TwoLayerReLU(400, 80, 3)):
            assert pathnet.plan_for(layer, x, return_path_norm=True).backend == "triton"
            checked = list(card.loaded)
            layer(x, return_path_norm=True)[0].sum().backward()
            assert card.loaded == checked
    assert set(checked) >= PRODUCTS
