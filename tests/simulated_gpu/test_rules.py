"""Each rule of the simulated GPU, proved by a planted fault beside a program that keeps it."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import pathnet
from pathnet.kernels import cuda
from pathnet.optim.graph import leave_failed_capture
from tests import simulated_gpu as sim
from tests.simulated_gpu import runtime
from tests.simulated_gpu.operators import own_kernel

pytestmark = pytest.mark.simulated


@triton.jit
def double_kernel(source, out):
    at = tl.arange(0, 128)
    tl.store(out + at, 2 * tl.load(source + at))


def ones(device="cuda"):
    return torch.ones(128, device=device)


def launch_by_address(compiled, source, out, stream=None):
    """As pathnet launches: Triton looks at no tensor."""
    compiled[1, 1, 1](source.data_ptr(), out.data_ptr(), stream=stream)


@pytest.fixture
def compiled():
    return double_kernel[1,](ones(), ones())


# ----------------------------------------------------------------------------------------- devices


def test_operators_compute_what_the_cpus_do():
    def program(x):
        out = torch.mm(x.T, x[:, 1:], out=x.new_empty(0))
        values, indices = x.sort(1)
        x[x > 1] = 0.1
        return out, values, indices, x.remainder(0.3), x[[2, 0]], x.nonzero(), x.half().sum(0)

    x = torch.randn(5, 4, dtype=torch.float64)
    found = program(x.to("cuda:1"))
    assert {tensor.device for tensor in found} == {torch.device("cuda", 1)}
    torch.testing.assert_close([t.cpu() for t in found], program(x), rtol=0, atol=0)
    assert torch.empty(3, device="cuda").isnan().all()


@pytest.mark.parametrize(
    "mixing",
    [
        lambda: ones() + ones("cpu"),
        lambda: ones() + ones("cuda:1"),
        lambda: ones() * ones("cuda:1")[0],
        lambda: ones("cpu")[0].add_(ones()[0]),
        lambda: torch.cat([ones(), ones("cpu")]),
        lambda: ones("cpu")[ones().long()],
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
    ],
)
def test_devices_do_not_mix(mixing):
    with pytest.raises(RuntimeError, match="device"):
        mixing()
    assert (ones() * torch.tensor(3.0))[torch.tensor([0])].item() == 3  # which CUDA allows


def test_what_only_the_cpu_can_do_is_refused():
    with pytest.raises(NotImplementedError):
        ones().long() @ ones().long()
    weight, rate = ones().double().requires_grad_(), ones()[0].double()
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="expected scalar type Float"):
        torch.optim.Adam([weight], rate, fused=True).step()


def test_a_kernel_reaches_only_its_own_gpus_memory(compiled):
    launch_by_address(compiled, ones(), out := ones())
    assert out.tolist() == [2] * 128
    with pytest.raises(sim.Fault, match="not on cuda:0"), sim.raising_faults():
        launch_by_address(compiled, ones("cuda:1"), out)
    with pytest.raises(sim.Fault, match="in no tensor on a GPU"), sim.raising_faults():
        launch_by_address(compiled, ones("cpu"), out)


def test_a_launch_needs_its_own_gpus_stream_kernel_and_context(compiled):
    source, out = ones(), ones()
    with pytest.raises(RuntimeError, match="stream belongs to another device"):
        launch_by_address(compiled, source, out, torch.cuda.Stream(1).cuda_stream)
    with torch.cuda.device(1), pytest.raises(RuntimeError, match="loaded on another device"):
        launch_by_address(compiled, ones(), ones())
    load = runtime.library().cuModuleLoadData
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(load, ctypes.byref(ctypes.c_void_p()), None).result() == 201


def test_a_pointer_is_as_aligned_as_its_kernel_assumes(compiled):
    with pytest.raises(sim.Fault, match="misaligned"), sim.raising_faults():
        launch_by_address(compiled, torch.ones(129, device="cuda")[1:], ones())


def test_an_overrun_is_found_within_the_allocators_block(compiled):
    with pytest.raises(Exception, match="out of bounds"), sim.raising_faults():
        launch_by_address(compiled, ones(), torch.ones(127, device="cuda"))


# ----------------------------------------------------------------------------------------- streams


def by_an_event(side):
    torch.cuda.current_stream().wait_stream(side)


ORDERINGS = by_an_event, torch.cuda.Stream.synchronize, lambda _: torch.cuda.synchronize()
RACES = {
    "reads memory without waiting for another's write": (torch.Tensor.neg_, torch.sum),
    "writes memory without waiting for another's read": (torch.sum, torch.Tensor.neg_),
    "writes memory without waiting for another's write": (
        lambda x: x.copy_(ones("cpu"), non_blocking=True),
        lambda x: x.copy_(ones("cpu")),
    ),
}


@pytest.mark.parametrize("report", RACES)
def test_two_streams_need_an_order(report):
    def program(ordering):
        (first, second), x, side = RACES[report], ones(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first(x)
        ordering(side)
        second(x)

    for ordering in ORDERINGS:
        program(ordering)
    with pytest.raises(sim.Fault, match=report), sim.raising_faults():
        program(lambda _: None)
    torch.cuda.synchronize()


def test_memory_that_a_side_stream_uses_is_not_reused():
    def program(records):
        x, side = ones(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if records:
            x.record_stream(side)
        del x
        return [ones() for _ in range(3)]

    gc.collect()
    program(records=True)
    with pytest.raises(sim.Fault, match="race between streams"), sim.raising_faults():
        program(records=False)
    torch.cuda.synchronize()


def test_a_triton_launch_on_the_wrong_stream_is_a_race(compiled):
    with torch.cuda.stream(torch.cuda.Stream()):
        source, out = ones(), ones()
        launch_by_address(compiled, source, out)
        with pytest.raises(sim.Fault, match="race between streams"), sim.raising_faults():
            launch_by_address(compiled, source, out, stream=0)
    torch.cuda.synchronize()


# ------------------------------------------------------------------------------------------ graphs


def captured(work, **options):
    graph, stream, pool = (
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
        torch.cuda.graph_pool_handle(),
    )
    try:
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, **options):
            result = work()
    except RuntimeError:
        graph.reset()
        leave_failed_capture(pool)
        raise
    by_an_event(stream)  # before it captures, torch 2.11 writes the generator's seed on that stream
    return graph, result


def test_a_capture_runs_nothing_and_a_replay_runs_what_was_captured(compiled):
    x, doubled, factor = ones(), ones(), torch.tensor(3.0)

    def work():
        launch_by_address(compiled, x.add_(1), doubled)
        return doubled * factor, torch.rand(1, device="cuda")

    with sim.counting() as counts:
        graph, (result, drawn) = captured(work)
        assert x[0] == 1
        factor += 1  # the graph holds its old value
        draws = set()
        for expected in (12, 18):
            graph.replay()
            assert result[0] == expected
            draws.add(drawn.item())
    assert len(draws) == 2
    assert counts.captured == ["aten::add_", "double_kernel", "aten::mul", "aten::uniform_"]
    assert (counts.captures, counts.replays) == (1, 2)


def forks(x, joins=False):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg_()
    if joins:
        by_an_event(side)


def allocates(_):
    runtime.library().cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4))


FORBIDDEN = {
    "item": lambda x: x[0].item(),
    "nonzero": torch.nonzero,
    "mask": lambda x: x[x > 0],
    "synchronize": lambda _: torch.cuda.synchronize(),
    "malloc": allocates,
    "unjoined stream": forks,
    "uncaptured event": lambda _: by_an_event(torch.cuda.default_stream()),
    "default stream": lambda _: torch.cuda.default_stream().wait_stream(
        torch.cuda.current_stream()
    ),
}


@pytest.mark.parametrize("deed", FORBIDDEN)
def test_a_capture_is_invalidated(deed):
    x = ones()
    with pytest.raises(RuntimeError, match=r"previous error during capture|unjoined work"):
        captured(lambda: FORBIDDEN[deed](x))
    graph, _ = captured(lambda: forks(x, joins=True))
    graph.replay()
    assert x[0] == -1


def test_destroying_a_graph_invalidates_a_capture():
    x = ones()
    old = [captured(x.neg_)]
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: (x.neg_(), old.clear()))


def test_another_thread_invalidates_only_a_global_capture():
    def work():
        thread = threading.Thread(target=allocates, args=[None])
        thread.start()
        thread.join()
        return ones()

    captured(work, capture_error_mode="thread_local")
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(work, capture_error_mode="global")


def test_a_graph_does_not_keep_its_inputs_alive():
    torch.cuda.empty_cache()
    large = [torch.ones(2**23, device="cuda")]
    graph, _ = captured(lambda: large[0].sum())
    large.clear()
    torch.cuda.empty_cache()
    with pytest.raises(sim.Fault, match="illegal memory access"), sim.raising_faults():
        graph.replay()


# ------------------------------------------------------------------- counts, and what is not known


def test_waits_and_copies_are_counted():
    x = ones()
    with sim.counting() as counts:
        y = x.sum() + 1
        assert (counts.names, counts.waits) == (["aten::sum", "aten::add"], 0)
        y.item(), x.cpu(), x.unique(), torch.cuda.synchronize()
    x.cpu()
    assert (counts.waits, counts.copies) == (4, 2)


def test_an_unknown_call_is_a_fault_even_if_its_error_is_ignored():
    with pytest.raises(sim.Fault, match="cudaDeviceReset is not simulated"), sim.raising_faults():
        runtime.library().cudaDeviceReset()
    runtime.library().cudaGetLastError()


def test_a_kernel_that_nothing_computes_is_a_fault():
    with pytest.raises(sim.Fault, match="nothing computes the kernel"), sim.raising_faults():
        own_kernel(torch.ops.aten.copy_.default)(ones(), ones().half())
    layer, x = pathnet.TwoLayerReLU(3, 5, device="cuda"), ones()[:3].view(1, 3)
    with pathnet.use_route("mask"):
        without_twin = pathnet.plan_for(layer, x).kernels._route
    with pytest.raises(sim.Fault, match="has no CPU kernel"), sim.raising_faults():
        without_twin.forward(x, layer.weights.map(torch.detach), None)


def test_the_planted_faults_act():
    weights = pathnet.TwoLayerReLU(3, 20, device="cuda").weights.map(torch.detach)
    library = cuda.CudaKernels()
    right = library.path_norm(weights, 1)
    with sim.wrong("masses_kernel"):
        assert library.path_norm(weights, 1) > right + 1
    with sim.failing("masses_kernel"), pytest.raises(RuntimeError, match="planted failure"):
        library.path_norm(weights, 1)
    with sim.failing_captures(), pytest.raises(RuntimeError, match="during capture"):
        captured(ones)
    assert library.path_norm(weights, 1) == right
