"""What the Triton kernels compile to, for each card that they must fit."""

import itertools
import re

import pytest
import torch

pytest.importorskip("triton")

from pathnet.kernels.triton import backend
from tests.kernels.offline import SHARED_BYTES, compiling, launch_all, resources

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PRODUCTS = {"forward_kernel", "weight_backward_kernel", "input_backward_kernel"}


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def matrix_instructions(kernel):
    return set(re.findall(r"(?:wgmma\.mma_async|mma\.sync)\S+", kernel.asm["ptx"]))


def assert_fits(architecture, d, m, k, *dtypes):
    with compiling(architecture) as kernels:
        _, weights, out = launch_all(100, d, m, k, *dtypes)
        backend.path_norm_backward(weights, backend.path_norm(weights), out, True)
    assert {kernel.name for kernel in kernels} >= PRODUCTS
    for kernel in {kernel.hash: kernel for kernel in kernels}.values():
        used = resources(kernel)
        assert used.shared_bytes <= SHARED_BYTES[architecture], kernel.name
        assert used.stack_bytes == 0, kernel.name
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
        if kernel.name in PRODUCTS:
            kind = "wgmma" if architecture == 90 else "mma.sync"
            assert any(i.startswith(kind) for i in matrix_instructions(kernel)), kernel.name


@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize(("k", "dtype"), [(1, F32), (1, BF16), (1, F16), (10, F32)], ids=str)
def test_the_papers_shapes_fit(architecture, k, dtype):
    for d in (784, 3072):
        assert_fits(architecture, d, 10_000, k, dtype)


LAYERS = [(784, 10_000), (784, 10_001), (53, 10_001), (784, 128), (53, 201), (1, 1)]


@pytest.mark.full
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize(("layer", "k"), list(itertools.product(LAYERS, (1, 10))), ids=str)
def test_every_configuration_fits(architecture, layer, k, tf32):
    for dtypes in [(F32, F32), (F16, F16), (BF16, BF16), (BF16, F32)]:
        assert_fits(architecture, *layer, k, *dtypes)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert_fits(architecture, *layer, k, F32)


@pytest.mark.full
@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize("only", range(5))
def test_each_gradient_compiles_alone(only, with_norm, k):
    with compiling(86) as kernels:
        launch_all(100, 784, 10_000, k, F32, None, [i == only for i in range(5)], with_norm)
    assert all(kernel.metadata.shared <= SHARED_BYTES[86] for kernel in kernels)


def product_operands(architecture):
    with compiling(architecture) as kernels:
        launch_all(100, 784, 10_000, 1, F32)
    instructions = set().union(*map(matrix_instructions, kernels))
    return {re.search(r"\.(bf16|tf32)\.", instruction)[1] for instruction in instructions}


def test_float32_is_not_tf32_by_default():
    assert product_operands(90) == {"bf16"}


def test_tf32_runs_when_it_is_allowed(tf32):
    assert product_operands(90) == {"tf32"}


@pytest.mark.parametrize(("k", "dtype"), [(1, F32), (1, BF16), (10, F32)], ids=str)
def test_a_new_batch_size_compiles_nothing(k, dtype):
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, k, dtype)
        first = {kernel.hash for kernel in kernels}
        for n in (1, 16, 17, 4096, 220_000):
            launch_all(n, 784, 10_000, k, dtype)
    assert {kernel.hash for kernel in kernels} == first


def test_no_product_runs_for_a_gradient_that_is_not_wanted():
    with compiling(90) as kernels:
        launch_all(100, 784, 10_000, 1, F32, None, (False, False, True, False, True))
    assert {kernel.name for kernel in kernels} & PRODUCTS == {"forward_kernel"}
