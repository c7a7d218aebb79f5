"""Shapes at the edges of the kernels' own blocks, and the sizes that people use.

All are on small integers, where every result must equal float64's.
"""

import signal
import statistics
import subprocess

import pytest
import torch

import pathnet
from pathnet.kernels.cpu import backend as cpu
from tests.conftest import ROOT
from tests.oracle import assert_exact_in_layer_and_step, integer_problem, threads

CUSTOMARY = [(64, 3072, 256), (128, 784, 512), (256, 768, 300), (512, 512, 128), (1024, 384, 200)]
CUSTOMARY += [(100, 1024, 384), (128, 2048, 64)]


def around(blocks, below=1):
    """Each block exactly full, one short and one over."""
    return sorted({size for block in blocks for size in range(block - below, block + 2)} - {0, -1})


def check(shape, density=1.0, device="cpu", active=0.5):
    tensors, grad_y = integer_problem(*shape, device=device)
    tensors[0] *= torch.rand(shape[:2], device=device) < density
    tensors[2] += round(2 * shape[1] ** 0.5 * statistics.NormalDist().inv_cdf(active))
    try:
        assert_exact_in_layer_and_step(tensors, grad_y)
    except AssertionError as error:
        raise AssertionError(f"n, d, m, k = {shape} at density {density}: result {error}") from None


def edge_shapes(blocks, full):
    """One size at each of its edges, with the others filling a block and so the scratch."""
    # The backward has a column for the bias, so its blocks end one input earlier.
    for axis, (name, below) in enumerate([("samples", 1), ("inputs", 2), ("neurons", 1)]):
        for size in around(blocks[name], below):
            yield *full[:axis], size, *full[axis + 1 :]


@pytest.mark.parametrize("tiling", cpu.TILINGS)
@pytest.mark.parametrize(("route", "k"), [("mask", 1), ("dense", 10)])
def test_each_edge_of_each_block(build, route, k, tiling):
    cache, fixed = cpu.TILINGS[tiling], build.block_sizes()
    blocks = {
        "samples": [cache.samples, cache.rows],
        "inputs": [cache.depth, cache.columns],
        "neurons": [cache.rows],
    }
    if tiling == "default":
        blocks = {name: sizes + fixed[name] for name, sizes in blocks.items()}
    full = 128, 191, 128
    with pathnet.use_route(route, tiling), threads(1):  # more threads would cut the blocks smaller
        for shape in edge_shapes(blocks, full):
            check((*shape, k) if shape[1] < 2000 else (20, shape[1], 20, k))
        if tiling == "default":  # long rows lower a block, here to 320
            for rows in around([320]):
                check((5, cache.columns - 1, rows, k))
            check((321, cache.columns, 5, k))


@pytest.mark.parametrize("k", [1, 10])
def test_each_edge_where_zeros_are_skipped(build, k):
    fixed, cache = build.block_sizes(), cpu.TILINGS["default"]
    blocks = {name: [size for size in sizes if 32 <= size < 200] for name, sizes in fixed.items()}
    blocks["inputs"] += [cache.rows, 2 * cache.rows]
    blocks["neurons"] += [cache.rows]
    with threads(1):
        for shape in edge_shapes(blocks, (128, 191, 224)):
            check((*shape, k), density=0.02)
        check((70, cache.columns, 100, k), density=0.02)


def test_each_edge_of_the_outputs(build):
    for k in around(build.block_sizes()["outputs"]):
        check((130, 70, 130, k))
        check((20, 3, 20, k))


def test_each_width_of_a_list_and_each_count_of_last_samples(build):
    lanes = min(build.block_sizes()["inputs"])  # the smallest block
    with pathnet.use_route("dense"), threads(1):
        for vectors in range(1, 14):
            check((70, vectors * lanes - 1, 70, 3), active=0.05)
            check((70, 300, vectors * lanes, 3), density=0.02)
        for last in range(1, 2 * lanes):
            check((32 * (last % 2) + last, 403, 13, 3))


@pytest.mark.parametrize("active", [1e-9, 0.25, 1 - 1e-9])
def test_any_fraction_of_active_pairs(build, active):
    with pathnet.use_route("dense"):
        check((130, 250, 130, 10), active=active)


@pytest.mark.parametrize("density", [1.0, 0.1])
def test_customary_sizes(build, density):
    for index, shape in enumerate(CUSTOMARY):
        with threads(1 + index % 3):
            check((*shape, 10), density)
            check((*shape, 1), density)


BLOCK = "Buffer<float> room(32 * 64); const Block block = padded(room.get(), 32, 37, 64);"
OVERRUNS = {
    "a buffer": "Buffer<float> room(20); store(room.get() + (21 - kLanes), Vec{});",
    "a thread's part": "PerThread<float> room(20, 2); room[0][20] = 1;",
    "a member": "struct { Array<float, 16> a, b; } room; room.a[16] = 1;",
    "the start": "Buffer<float> room(20); load(room.get() + -1, 2);",
    "a part's rows": f"{BLOCK} block.rows_in({{0, 16}})[16][0] = 1;",
    "a part's columns": f"{BLOCK} store(block.columns_in({{0, 18}})[0] + 16, Vec{{}});",
    "a part of a part": f"{BLOCK} block.rows_in({{0, 16}}).rows_in({{12, 6}});",
    "a row of a matrix": "Buffer<float> room(20); matrix(room.get(), 2, 10)[0][10] = 1;",
    # A matmul that writes whole tiles of rows, into a part that ends within a tile.
    "a whole tile": f"{BLOCK} const Block to = block.rows_in({{0, 16}}); Tile<1> tile = {{}};"
    " for_each_sum(tile, kTileRows, [&](int r, int c, Vec v) { store(to[12 + r] + c, v); });",
    "nothing": f"{BLOCK} store(room.get() + 2047, Vec{{}}, 1);"
    " store(block.columns_in({16, 21})[31] + 20, Vec{});",  # the last part owns the padding
}


def test_the_checked_build_traps_an_overrun(tmp_path):
    cases = "".join(
        f"if (count == {i + 1}) {{ {code} }}" for i, code in enumerate(OVERRUNS.values())
    )
    source = (
        f'#include "matmul.h"\nusing namespace pathnet; int main(int count, char**) {{ {cases} }}'
    )
    flags = ["-std=c++17", "-DPATHNET_CHECKED", "-I", ROOT / "csrc/cpu/primitives", "-xc++", "-"]
    subprocess.run(["c++", *flags, "-o", tmp_path / "probe"], input=source, text=True, check=True)
    for index, name in enumerate(OVERRUNS):
        result = subprocess.run([tmp_path / "probe", *"x" * index], capture_output=True)
        assert result.returncode == (0 if name == "nothing" else -signal.SIGABRT), name
