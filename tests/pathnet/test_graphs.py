"""Steps on a GPU: which are replayed as CUDA graphs, and what happens when one cannot be."""

import copy
import gc
import random
import threading
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pathnet
from pathnet.kernels.contract import Settings
from pathnet.optim import graph, runner
from pathnet.optim.penalty import Penalty
from pathnet.optim.update import DeviceSettings
from tests import simulated_gpu as sim
from tests.oracle import assert_equal, layer_of, problem
from tests.pathnet.test_warm_optimizers import check_changes

pytestmark = pytest.mark.simulated
no_warning = pytest.mark.filterwarnings("error")
KINDS = [pathnet.FusedAdam, pathnet.FusedSGD]


def trained(loop, replays, kind=pathnet.FusedAdam):
    """The losses and weights of `loop(optimizer, x, target)`, and the counts of what it ran."""
    tensors, target = problem(20, 9, 40, device="cuda")
    optimizer = kind(layer_of(tensors), 1e-3, penalty=1e-3, graph=replays)
    with sim.counting() as counts:
        losses = list(loop(optimizer, tensors[0], target))
    return [*losses, *optimizer.layer.weights], counts


def replayed(loop, kind=pathnet.FusedAdam):
    """The captures and replays of a loop, whose results must be those of plain steps."""
    expected, _ = trained(loop, False, kind)
    found, counts = trained(loop, True, kind)
    assert_equal(found, expected)
    return counts.captures, counts.replays


def one_cycle(optimizer, x, target):
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
    for step in range(10):
        yield optimizer.train_step(x.roll(step, 0), target)
        schedule.step()


@no_warning
@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_a_schedule_of_any_setting(kind):
    assert replayed(one_cycle, kind) == (1, 9)


def test_a_graph_that_would_hold_a_stale_setting_is_not_replayed():
    with pathnet.use_route("products"), pytest.warns(UserWarning, match="replays nothing"):
        assert replayed(one_cycle) == (0, 0)


@no_warning
def test_a_new_allowance_gets_a_new_graph():
    def loop(optimizer, x, target):
        for allowance in (0, 0, 0, 1e6, 1e6, 1e6):
            optimizer.param_groups[0]["allowance"] = allowance
            yield optimizer.train_step(x, target)

    assert replayed(loop) == (2, 4)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:graph=True replays nothing")
@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_graph_equals_a_fresh_plain_step_after_any_change(kind):
    with sim.counting() as counts:
        check_changes(kind, "train_step", 1, "cuda", graph=True, repeats=2)
    assert counts.replays > 30


def test_the_settings_on_a_gpu_follow_each_change_without_a_wait():
    settings = DeviceSettings(torch.ones(1, device="cuda"), 0)
    usual = Settings(0.1, 0.9, 0.99, 1e-8)
    for rows in ([usual] * 4, [usual._replace(beta1=0.5)] * 4, [usual, Settings(2, 0, 3)] * 2):
        with sim.counting() as counts:
            settings.set(rows, Penalty(rows[0].beta1))
        assert not counts.waits
        assert settings.table.tolist() == [list(row) for row in rows]


@no_warning
def test_a_graph_sends_the_gradient_on_and_outlives_inference_mode():
    def loop(optimizer, x, target):
        for step in range(3):
            inputs = x.roll(step, 0).view(4, 5, 9).requires_grad_()
            optimizer.train_step(inputs, target.view(4, 5), backpropagate=True)
            yield inputs.grad
        for mode in (True, True, False):
            with torch.inference_mode(mode):
                yield optimizer.train_step(x, target)

    assert replayed(loop) == (2, 4)


# ---------------------------------------------------------------------------- what is one kind


class Task:
    def __init__(self, factor):
        self.factor = factor

    def loss(self, y, target):
        return self.factor * (y - target).abs().mean()


@no_warning
def test_a_bound_method_or_an_equal_built_in_loss_is_the_same_loss():
    tasks = Task(1.0), Task(3.0)

    def loop(optimizer, x, target):
        for _ in range(3):
            for loss in (*(task.loss for task in tasks), pathnet.Hinge(2.0), pathnet.Hinge(3.0)):
                yield optimizer.train_step(x, target.sign(), loss)

    assert replayed(loop) == (4, 8)


def with_new_losses(optimizer, x, target):
    return (optimizer.train_step(x, target, Task(step).loss) for step in range(12))


def with_moving_weights(optimizer, x, target):
    weight, earlier = optimizer.layer.hidden_weight, []
    for _ in range(12):
        earlier.append(weight.data)
        weight.data = weight.data.clone()
        yield optimizer.train_step(x, target)


def with_strided_weights(optimizer, x, target):
    weight = optimizer.layer.hidden_weight
    weight.data = weight.data.T.contiguous().T
    return (optimizer.train_step(x, target) for _ in range(12))


def with_a_hook(optimizer, x, target):
    optimizer.layer.register_forward_hook(lambda *_: None)
    return (optimizer.train_step(x, target) for _ in range(2))


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (with_new_losses, "loss_fn is a new object"),
        (with_moving_weights, "other memory"),
        (with_strided_weights, "keep them contiguous"),
        (with_a_hook, "hook"),
    ],
)
def test_one_warning_says_why_nothing_is_replayed(loop, reason):
    with pytest.warns(UserWarning, match=f"replays nothing.*{reason}") as said:
        assert replayed(loop) == (0, 0)
    assert [warning.filename for warning in said] == [__file__]


@no_warning
def test_graphs_stay_while_sizes_take_turns_and_an_idle_one_gives_way(monkeypatch):
    monkeypatch.setattr(runner, "MOST_GRAPHS", 2)
    monkeypatch.setattr(runner, "MOST_PREPARED", 4)
    monkeypatch.setattr(runner, "IDLE_STEPS", 8)

    def loop(sizes):
        return lambda optimizer, x, y: (optimizer.train_step(x[:n], y[:n]) for n in sizes)

    in_turns = [1, 1, 2, 2, *[1, 2, 3, 4, 5, 6] * 3]
    assert replayed(loop(in_turns)) == (2, 8)
    assert replayed(loop([1, 1, 2, 2, *[7] * 10])) == (3, 2 + 4)


def fit(layer, x, y=None, **options):
    options = {"penalty": 1e-3, "steps": 6, "seed": 0, "progress": False, **options}
    return pathnet.fit(layer, x, y, **options)


@no_warning
def test_fit_captures_each_batch_size_at_most_once():
    draw, sizes = random.Random(0), range(20, 31)
    batches = [draw.sample(range(100), draw.choice(sizes)) for _ in range(60)]
    table = TensorDataset(torch.rand(100, 8), torch.rand(100))
    layer = pathnet.TwoLayerReLU(8, 40, device="cuda")
    with sim.counting() as counts:
        fit(layer, DataLoader(table, batch_sampler=batches), steps=60, shrink=False)
    assert counts.captures == runner.MOST_GRAPHS
    assert counts.replays > 30


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:fit set this layer")
@pytest.mark.parametrize(
    ("how", "room", "replays"), [("usual", 256, 5), ("own loss", 128, 0), ("sharded", 128, 0)]
)
def test_fit_pads_only_what_it_replays_and_returns_no_padding(
    how, room, replays, tmp_path, request
):
    x, y, *_ = pathnet.data.load("digits", n=200)
    options = {
        "loss": torch.nn.L1Loss() if how == "own loss" else "squared",
        "group": request.getfixturevalue("one_rank") if how == "sharded" else None,
    }
    spy = mock.patch.object(
        runner.StepRunner, "step", autospec=True, side_effect=runner.StepRunner.step
    )
    with spy as steps, sim.counting() as counts:
        layer = fit(pathnet.TwoLayerReLU(64, 2000, device="cuda"), x, y, **options).layer
    assert {len(call.args[1].weights.hidden_weight) for call in steps.call_args_list} == {room}
    assert counts.replays == replays
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in layer.parameters())
    safetensors.torch.save_model(layer, tmp_path / "layer")


# ------------------------------------------------------------------------- a capture that fails


def assert_the_gpu_is_as_before():
    """A failed capture must leave neither a stream nor the allocator in capture mode."""

    def reserved():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert gc.isenabled()
    before = reserved()
    torch.empty(2**23, device="cuda").record_stream(torch.cuda.Stream())
    assert reserved() == before


@pytest.mark.parametrize("shrink", [False, True])
def test_fit_survives_a_failed_capture_with_one_warning(shrink):
    layer = pathnet.TwoLayerReLU(8, 40, device="cuda")
    x, y = torch.rand(200, 8), torch.rand(200)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        expected = fit(layer, x, y, shrink=shrink)
        with sim.failing_captures(), sim.counting() as counts:
            found = fit(layer, x, y, shrink=shrink)
    assert sum("could not be captured" in str(warning.message) for warning in said) == 1
    assert counts.replays == 0
    assert_equal(found.layer.weights, expected.layer.weights)
    assert found.history.loss == expected.history.loss
    assert_the_gpu_is_as_before()


def waiting_loss(y, target):
    error = (y - target).square().mean()
    return error if error.item() < 1e6 else error.sqrt()


def test_a_loss_that_waits_for_the_gpu_gets_one_warning_and_plain_steps():
    def loop(optimizer, x, target):
        return (optimizer.train_step(x[:n], target[:n], waiting_loss) for n in [20, 7] * 6)

    with pytest.warns(UserWarning, match="could not be captured.*not permitted") as said:
        assert replayed(loop) == (2, 0)  # the second capture resets PyTorch's random generator
    assert [warning.filename for warning in said] == [__file__]
    assert_the_gpu_is_as_before()
    assert replayed(one_cycle) == (1, 9)


@no_warning
def test_a_failed_capture_takes_no_part_of_its_step():
    tensors, target = problem(20, 9, 40, device="cuda")
    optimizer = pathnet.FusedAdam(layer_of(tensors), penalty=1e-3, graph=True)
    optimizer.train_step(tensors[0], target)
    before = copy.deepcopy([optimizer.layer.weights, optimizer.state_dict()["state"]])
    with sim.failing_captures(), pytest.raises(UserWarning, match="could not be captured"):
        optimizer.train_step(tensors[0], target)
    assert_close([optimizer.layer.weights, optimizer.state_dict()["state"]], before, rtol=0, atol=0)


def test_the_collector_destroys_no_graph_during_a_capture():
    x = torch.ones(1, device="cuda")
    cycle = [graph.Graph(lambda x: [x + 1], [x])]
    cycle.append(cycle)
    gc.collect()
    holder = [cycle]
    del cycle

    def work(x):
        holder.clear()
        collections = [stats["collections"] for stats in gc.get_stats()]
        garbage = [[] for _ in range(20_000)]
        assert collections == [stats["collections"] for stats in gc.get_stats()]
        return [x + len(garbage)]

    assert graph.Graph(work, [x]).replay([x + 1])[0].item() == 20_002
    assert gc.isenabled()


def test_captures_take_turns_and_tolerate_other_threads():
    x, order = torch.ones(1, device="cuda"), []

    def second(x):
        order.append("second")
        return [x + 2]

    def allocate_and_capture():
        torch.empty(2**24, device="cuda")  # its cudaMalloc would end a capture in the default mode
        order.append("allocated")
        allocated.set()
        graph.capture(second, [x])

    allocated, other = threading.Event(), threading.Thread(target=allocate_and_capture)

    def first(x):
        other.start()
        allocated.wait(10)
        other.join(0.1)
        order.append("first")
        return [x + 1]

    captured = graph.Graph(first, [x])
    other.join()
    assert order == ["allocated", "first", "second"]
    assert captured.replay([x])[0].item() == 2


# ------------------------------------------------------------------------------------ precision


@pytest.mark.filterwarnings("ignore:.*(sm_75|compute capability|Triton)")
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16])
def test_a_step_without_bfloat16_runs_in_float32_under_float16_autocast(hooked, x_dtype):
    def stepped(narrow):
        tensors, target = problem(20, 9, 40, device=device)
        layer, x = layer_of(tensors), tensors[0].to(x_dtype)
        if hooked:
            layer.register_forward_hook(lambda *_: None)
        x = (x if narrow else x.float()).requires_grad_()
        with torch.autocast("cuda", torch.float16, enabled=narrow):
            pathnet.FusedSGD(layer, 0.1).train_step(x, target, backpropagate=True)
        return [*layer.weights, x.grad.to(x_dtype)]

    with sim.using(75) as device:
        assert_equal(stepped(True), stepped(False))
