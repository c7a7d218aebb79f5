"""CUDA graphs, with stand-ins for the card: what is replayed, and what `fit` pads for it."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch

import pathnet
from pathnet.kernels.contract import Settings
from pathnet.optim import graph
from pathnet.optim.update import DeviceSettings
from tests.oracle import assert_equal, layer_of, problem
from tests.pathnet.test_fit import fit


@pytest.fixture
def replays(monkeypatch):
    """CPU tensors count as a GPU's. The list gets the number of each replayed graph."""
    done, graphs = [], iter(range(10**6))

    def capture(work, inputs):
        result, number = torch.empty(()), next(graphs)
        return lambda: (result.copy_(work(*inputs)[0]), done.append(number)), [result]

    for name in ("has_graphs", "can_replay"):
        monkeypatch.setattr(graph, name, lambda _: True)
    monkeypatch.setattr(graph, "capture", capture)
    return done


def under_one_cycle(kind, replayed):
    tensors, target = problem(20, 9, 40)
    optimizer = kind(layer := layer_of(tensors), 1e-3, penalty=1e-3, graph=replayed)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
    for _ in range(10):
        optimizer.train_step(tensors[0], target)
        schedule.step()
    return layer.weights


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [pathnet.FusedAdam, pathnet.FusedSGD])
def test_one_graph_serves_a_schedule_of_any_setting(replays, kind):
    assert_equal(under_one_cycle(kind, True), under_one_cycle(kind, False))
    assert replays == [0] * 9


def test_a_graph_that_would_hold_a_stale_setting_is_not_replayed(replays):
    with pathnet.use_route("products"), pytest.warns(UserWarning, match="replays nothing"):
        under_one_cycle(pathnet.FusedAdam, True)
    assert not replays


@pytest.mark.filterwarnings("error")
def test_a_new_allowance_gets_a_new_graph(replays):
    tensors, target = problem(20, 9, 40)
    optimizer = pathnet.FusedAdam(layer_of(tensors), penalty=1e-3, graph=True)
    for allowance in (0, 0, 0, 5, 5, 5):
        optimizer.param_groups[0]["allowance"] = allowance
        optimizer.train_step(tensors[0], target)
    assert replays == [0, 0, 1, 1]


def test_a_cards_table_follows_each_setting():
    settings, usual = DeviceSettings(torch.ones(1), 0), Settings(0.1, 0.9, 0.99, 1e-8)
    for rows in ([usual] * 4, [usual._replace(beta1=0.5)] * 4, [usual, Settings(2, 0, 3)] * 2):
        settings._fill(rows)
        settings.rows = rows
        assert settings.table.tolist() == [list(row) for row in rows]


def test_captures_take_turns_and_tolerate_other_threads():
    under_way, seen = [], []
    other = threading.Thread(target=graph.capture, args=(list, [torch.ones(1)]))

    @contextlib.contextmanager
    def capturing(*_, capture_error_mode, **__):
        under_way.append(capture_error_mode)
        seen.append(copy.copy(under_way))
        yield
        under_way.pop()

    def work(x):
        other.start()
        other.join(0.1)
        return [x]

    stubs = {"CUDAGraph": mock.Mock, "Stream": mock.Mock, "device": contextlib.nullcontext}
    with mock.patch.multiple(torch.cuda, graph=capturing, **stubs):
        assert graph.capture(work, [x := torch.ones(1)])[1] == [x]
        other.join()
    assert seen == [["thread_local"]] * 2


@pytest.mark.parametrize(("loss", "room"), [("squared", 256), (torch.nn.L1Loss(), 128)])
def test_fit_pads_only_what_it_replays_and_returns_no_padding(replays, loss, room, tmp_path):
    spy = mock.patch.object(
        pathnet.FusedAdam, "train_step", autospec=True, side_effect=pathnet.FusedAdam.train_step
    )
    with pathnet.use_route("products"), spy as steps:
        layer = fit(pathnet.TwoLayerReLU(64, 2000), steps=5, loss=loss).layer
    assert {call.args[0].layer.width for call in steps.call_args_list} == {room}
    assert len(replays) == (4 if loss == "squared" else 0)
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in layer.parameters())
    safetensors.torch.save_model(layer, tmp_path / "layer")
