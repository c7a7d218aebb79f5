"""The planner's default: the route with the cheapest estimate."""

import random
import re
import time
from unittest import mock

import pytest
import torch

import pathnet
from benchmarks import planner
from pathnet import TwoLayerReLU
from pathnet.kernels import backends
from pathnet.kernels.cpu import costs
from pathnet.kernels.planning import defaults, plan
from pathnet.kernels.planning.overrides import Choice
from pathnet.kernels.triton import costs as gpu_costs
from tests.oracle import assert_equal
from tests.routes import GRAVITON, MAC, XEON, ZEN_3, ZEN_4, planning_for, request

CPUS = {"Zen 4": ZEN_4, "Zen 3": ZEN_3, "Xeon": XEON, "Graviton": GRAVITON}
PAPER = {"n": 100, "d": 784, "m": 10_000, "k": 1}
INFERENCE = {"order": 0, "needs_grad": (False,) * 5}


def route(**options):
    return plan.make(request(**options), Choice()).route


@pytest.mark.parametrize("thread_count", [1, 2, 16])
@pytest.mark.parametrize("cpu", CPUS)
def test_the_benchmarks_shapes_stay_on_their_kernels(cpu, thread_count):
    shapes = [(n, 784, 10_000) for n in (16, 100, 1024, 8192)]
    shapes += [(100, 64, 10_000), (100, 3072, 10_000), (2048, 10, 10_000), (2048, 40, 10_000)]
    shapes += [(100, 784, 128), (100, 784, 1000), (100, 784, 100_000)]
    with planning_for(CPUS[cpu], thread_count):
        for n, d, m in shapes:
            assert {route(n=n, d=d, m=m, k=1, rule=rule) for rule in ("store", "adam")} == {"mask"}
        for n, d in (100, 784), (1024, 784):
            assert route(n=n, d=d, m=10_000, k=10) == "dense"
        assert route(n=1000, d=784, m=1000, k=10, order=0, density=3 / 16) == "dense"
        assert route(n=4096, d=768, m=8192, k=768, order=0, needs_grad=(True,) * 5) == "sparse"
        assert route(n=100, d=784, m=10_000, k=100) in ("sparse", "dense")
        assert route(n=2, d=256, m=2048, k=256, **INFERENCE) == "formula"


def test_a_xeon_leaves_a_very_short_batch_without_the_norm_to_pytorch():
    """The kernels' backward reads the weights again, and eager's only writes their gradient."""
    with planning_for(XEON):
        assert route(**PAPER | {"n": 8}, order=0) == "formula"
        assert route(**PAPER | {"n": 8}) == route(**PAPER, order=0) == "mask"


def test_the_reason_gives_the_two_cheapest_estimates():
    with planning_for(ZEN_4):
        found = plan.make(request(**PAPER), Choice())
    match = re.fullmatch(r"mask ([\d.]+) ms, products ([\d.]+) ms \(estimated\)", found.reason)
    assert float(match[1]) < float(match[2])


def random_request(draw):
    n, d, m, k = (round(most ** draw.random()) for most in (10**6, 10**4, 10**5, 10**3))
    dtype = draw.choice([torch.float32, torch.float32, *backends.SERVED_DTYPES])
    options = {"rule": draw.choice(["store", "store", "adam"]), "order": 1}
    if options["rule"] == "store":
        options["needs_grad"] = tuple(draw.random() < 0.5 for _ in range(5))
        options |= draw.choice([{}, INFERENCE, {"order": 0, "dropout": 0.1}, {"n": None}])
    power = 1 if "dropout" in options else draw.choice([1, 1, 3])
    sizes = {"n": n, "d": d, "m": m, "k": k, "dtype": dtype, "weight_dtypes": (dtype,) * 4}
    return request(**sizes | options, power=power, density=draw.choice([1.0, 0.25, 0.0]))


@pytest.mark.parametrize("machine", [ZEN_4, GRAVITON, MAC])
def test_any_request_gets_a_route_that_serves_it_with_no_clock(machine, monkeypatch):
    draw = random.Random(0)
    with planning_for(machine), monkeypatch.context() as patched:
        for clock in ("time", "monotonic", "perf_counter", "process_time"):
            patched.delattr(time, clock)
        for _ in range(300):
            asked = random_request(draw)
            backend = backends.select(None, asked.device, asked.dtype)
            times = defaults.estimates(asked, backend)
            assert min(times.values()) > 0, asked
            assert set(times) <= set(dict(plan.candidates(asked, backend))), asked
            assert times[plan.make(asked, Choice()).route] <= machine.margin * min(times.values())


def test_activations_beyond_the_budget_never_go_to_plain_autograd():
    with planning_for(MAC):
        assert route(n=10**5, m=10**4, k=300, order=0, dtype=torch.float64) == "products"


class ByZeros(costs.Costs):
    """The kernels win by far if under half of x is nonzero, and lose by far if not."""

    def seconds(self, route, request):
        return {"dense": 2 * request.density, "formula": 1.0, "products": 1.1}.get(route, 9.0)


def test_zeros_choose_the_route_of_each_call_whatever_came_before():
    layer, full = TwoLayerReLU(64, 50, 3), torch.randn(2, 20, 64)
    sparse = full * (torch.rand_like(full) < 0.2)
    results = []
    for batches in ([full, sparse, full], [sparse, full, sparse]):
        with planning_for(ByZeros("avx2")):
            for x in batches:
                found = pathnet.plan_for(layer, x)
                assert found.route == ("formula" if x is full else "dense")
                assert ("of x nonzero" in found.reason) == (x is sparse)
                assert pathnet.plan_for(layer, x, step=True).route == (
                    "products" if x is full else "dense"
                )
                results.append(layer(x))
    assert_equal(results[:3], [results[4], results[3], results[4]])


@pytest.mark.parametrize("cpu", CPUS)
def test_a_small_call_does_not_count_zeros(cpu):
    with planning_for(CPUS[cpu]):
        for n, d, m, k in (4, 8, 16, 1), (32, 40, 100, 3), (64, 64, 64, 20):
            assert plan.make(request(n=n, d=d, m=m, k=k, order=0), Choice()).for_input is None


@pytest.mark.parametrize("shape", [(1,), (3, 5), (7, 9, 160), (1000, 16)])
def test_the_density_is_that_of_any_layout(shape):
    x = torch.ones(shape)
    assert [defaults.density(t) for t in (x, 0 * x, torch.nan * x)] == [1, 0, 1]
    x[..., ::4] = 0
    assert defaults.density(x) == defaults.density(x.transpose(0, -1).contiguous().transpose(0, -1))
    assert defaults.density(x) == pytest.approx(float(x.mean()), abs=1 / 32)


def test_a_plan_for_other_threads_is_not_reused():
    asked = request(**PAPER)
    with planning_for(ZEN_4, 1):
        reason = plan.make(asked, Choice()).reason
        torch.set_num_threads(2)
        assert plan.make(asked, Choice()).reason != reason


def test_beside_a_matrix_unit_large_matmuls_are_pytorchs_until_tuned(monkeypatch):
    def loops(layer, x):
        asked = request(n=len(x), d=x.shape[1], m=layer.width, k=1, rule="adam", looped=True)
        return plan.make(asked, Choice()).request.looped

    small, large, x = TwoLayerReLU(784, 16), TwoLayerReLU(784, 10_000), torch.rand(400, 784)
    with planning_for(MAC):
        assert pathnet.plan_for(small, x[:20], return_path_norm=True).route == "mask"
        assert pathnet.plan_for(large, x, return_path_norm=True).route == "products"
        assert [loops(small, x[:20]), loops(large, x)] == [True, False]
        monkeypatch.setattr(plan.tuned, "look_up", lambda request: ("mask", "default"))
        plan.forget()
        assert pathnet.plan_for(large, x, return_path_norm=True).route == "mask"
        assert loops(large, x)


def test_the_fit_finds_the_rates_that_made_the_times():
    rows = []
    for case, _ in zip(planner.cases(0, wide=True), range(150), strict=False):
        asked = case.request()
        with planning_for(ZEN_4):
            routes = dict(plan.candidates(asked, backends.load("cpu"))).keys() - {"sparse"}
        works = {name: ZEN_4.work(name, asked, 2) for name in routes}
        times = {n: 1e-6 * sum(costs.RATES[k] * c for k, c in w.items()) for n, w in works.items()}
        rows.append(case._asdict() | times | {"threads": 2})
    with mock.patch.object(torch.cpu, "get_capabilities", return_value={"avx512_bf16": True}):
        assert planner.fit(rows) == pytest.approx(costs.RATES, rel=0.05, abs=1e-3)


@pytest.fixture
def on_gpu(monkeypatch):
    """Gives the default for the paper's shape, by the data sheet of one architecture."""

    def default(architecture, **options):
        sheet = gpu_costs.GPUS[divmod(architecture, 10)]
        monkeypatch.setattr(gpu_costs, "_gpu", lambda device: sheet)
        asked = request(device=torch.device("cuda", 0), **PAPER | options)
        return defaults.route(asked, backends.select(None, asked.device, asked.dtype))

    return default


@pytest.mark.simulated
@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_a_gpu_keeps_the_papers_shape_fused(architecture, on_gpu):
    for options in {}, {"rule": "adam"}, {"tf32": True}, {"dtype": torch.bfloat16}:
        name, reason = on_gpu(architecture, **options)
        assert (name, "not measured" in reason) == ("mask", True)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        (89, {"n": 8192}, "products"),
        (86, {"n": None}, "products"),
        (120, {"n": 8192}, "products"),
        (89, {"n": 8192, "tf32": True}, "mask"),
        (89, {"n": 8192, "dtype": torch.bfloat16}, "mask"),
        (90, {"n": 8192}, "mask"),
        (90, {"n": 8192, "order": 0}, "mask"),
        (90, {"n": 8, "m": 100, "order": 0}, "formula"),
    ],
)
def test_a_gpus_default_follows_its_rates(architecture, options, expected, on_gpu):
    assert on_gpu(architecture, **options)[0] == expected


@pytest.mark.simulated
def test_a_gpu_never_waits_to_count_zeros():
    from tests import simulated_gpu

    layer, x = TwoLayerReLU(784, 1000, 10, device="cuda"), torch.zeros(1000, 784, device="cuda")
    with simulated_gpu.counting() as counts:
        found = pathnet.plan_for(layer, x)
    assert (found.route, found.for_input, counts.waits) == ("formula", None, 0)


@pytest.mark.simulated
def test_on_a_gpu_a_fused_route_must_win_by_a_quarter():
    draw, device, margins = random.Random(0), torch.device("cuda", 0), []
    for _ in range(300):
        asked = random_request(draw)._replace(device=device)
        times = defaults.estimates(asked, backends.select(None, device, asked.dtype))
        plain = min(times[name] for name in times.keys() & {"formula", "products"})
        if fused := [times[name] for name in times.keys() - {"formula", "products"}]:
            margins.append(plain / min(fused))
            assert (next(iter(times.values())) == min(fused) < plain) == (margins[-1] > 1.25)
    assert any(1 < margin < 1.25 for margin in margins)
