"""Neurons sharded over real processes on loopback give what one process gives."""

import copy
import os
import shutil
import signal
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU
from pathnet.dispatch import inspection
from pathnet.sharding import state
from tests.pathnet.test_fit import FIXTURES, X, Y, fit, objective
from tests.processes import spawn, start
from tests.test_packaging import call


def seeded(width=41, k=1, **options):
    return TwoLayerReLU(
        64, width, k, output_bias=True, generator=torch.Generator().manual_seed(0), **options
    )


def summed(tensor):
    dist.all_reduce(tensor := tensor.detach().clone())
    return tensor


def steps_match(rank, group):
    for k, kind, norm, scale in [
        (1, pathnet.FusedAdam, "l1", 1.0),
        (1, pathnet.FusedSGD, "l1", 0.3),
        (3, pathnet.FusedSGD, "l2", 0.3),
    ]:
        whole, target, gradients = seeded(k=k, norm=norm, output_scale=scale), X[:50, :k], []
        shard = pathnet.shard(whole, group)
        for layer, options in ((whole, {}), (shard, {"group": group})):
            optimizer, x = kind(layer, 1e-3, 0.01, **options), X[:50].clone().requires_grad_()
            losses = [optimizer.train_step(x, target, backpropagate=True) for _ in range(3)]
            optimizer.train_step(X[:50], target / 0)
            gradients.append((losses, x.grad, optimizer.skipped_steps))
        assert_close(*gradients)
        assert_close(summed(shard.path_norm()), whole.path_norm())
        assert_close(summed(shard(X)), whole(X), rtol=1e-4, atol=1e-4)
    before = copy.deepcopy(shard)
    with pytest.raises(ValueError, match="ranks differ in their batch"):
        optimizer.train_step(X[:50].roll(int(rank == 1), 0), target)
    assert_close(shard.weights, before.weights)
    with pytest.warns(UserWarning, match="drift apart"):
        pathnet.FusedAdam(seeded()).train_step(X, Y)


def fits_match(rank, group, folder):
    for options in ({"shrink": False}, {}, {"method": "sgd", "momentum": 0.9}):
        alone, sharded = (
            fit(seeded(), steps=5, validation=(X, Y), group=g, **options) for g in (None, group)
        )
        assert_close(sharded.layer(X), alone.layer(X), rtol=1e-3, atol=1e-3)
        assert sharded.history.validation_loss == pytest.approx(
            alone.history.validation_loss, rel=1e-3
        )
    for mode in ("drop", True):
        options = {"steps": 300, "lr": 0.01, "penalty": 0.02, "shrink": mode}
        alone, shard = (
            fit(seeded(200), **options).layer,
            fit(
                pathnet.shard(seeded(200), group),
                group=group,
                checkpoint=folder / f"{mode}",
                **options,
            ).layer,
        )
        widths = summed(torch.eye(group.size())[rank] * shard.width)
        assert widths.max() - widths.min() <= 1
        assert widths.sum() < 150
        whole = pathnet.load_layer(folder / f"{mode}")
        assert_close(whole(X), summed(shard(X)), rtol=1e-4, atol=1e-4)
        assert objective(whole, penalty=0.02) < 1.05 * objective(alone, penalty=0.02)
    with pytest.raises(ValueError, match="ranks differ in the data"):
        fit(seeded(), y=Y + (rank == 1), group=group)
    assert fit(seeded(), group=group, callback=lambda _: rank == 1).steps == 50


def hooks_are_left_behind(group):
    whole, seen = seeded(), []
    expected = whole(X)
    whole.register_forward_hook(lambda *_: seen.append("called"))
    with pytest.warns(UserWarning, match="shard returns a copy with no hooks"):
        shard = pathnet.shard(whole, group)
    assert_close(summed(shard(X)), expected, rtol=1e-4, atol=1e-4)
    pathnet.FusedAdam(shard, group=group).train_step(X, Y)
    assert not seen
    whole(X)
    assert seen == ["called"]


def fewer_neurons_than_ranks(group, folder):
    x = X[:300] - X.mean(0)
    options = {"x": x, "y": x[:, 20].relu(), "penalty": 0.05, "lr": 0.01, "steps": 600}
    whole = fit(seeded(8), group=group, **options).layer
    assert whole.width == 1
    options |= {"group": group, "checkpoint": folder / "few", "resume": True}
    for last in (550, 600):
        stop = lambda result, last=last: result.steps == last  # noqa: E731
        shard = fit(pathnet.shard(seeded(8), group), callback=stop, **options).layer
    assert_close(summed(shard(x)), whole(x), rtol=1e-4, atol=1e-4)
    assert pathnet.load_layer(folder / "few").width == 1


def distributed_checkpoints(rank, group, folder):
    whole = seeded(k=3)
    shard = fit(pathnet.shard(whole, group), y=X[:, :3], steps=1, shrink=False, group=group).layer
    dcp.save({"model": shard}, checkpoint_id=folder / "plain")
    dcp.async_save({"model": shard}, checkpoint_id=folder / "staged").result()
    for name in ("plain", "staged"):
        dcp.load({"model": (fresh := pathnet.shard(whole, group))}, checkpoint_id=folder / name)
        assert_close(fresh.weights, shard.weights, rtol=0, atol=0)
    dcp.load({"model": whole}, checkpoint_id=folder / "plain")
    assert_close(whole(X), summed(shard(X)))

    optimizer = pathnet.FusedAdam(shard, group=group)
    optimizer.train_step(X, X[:, :3])
    narrowed = inspection.with_weights(shard, shard.weights.neurons(torch.arange(2)))
    refused = {"optimiser": optimizer.state_dict(), "has changed": narrowed.state_dict()}
    with mock.patch("pathnet.sharding.state._has_protocol", return_value=False):
        refused["version of torch"] = shard.state_dict()
    for reason, saved in refused.items():
        with pytest.raises(dcp.CheckpointException, match=reason):
            dcp.save(saved, checkpoint_id=folder / "refused")
    for owner, saved in [
        (optimizer, refused["optimiser"]),
        (shard, refused["version of torch"]),
        (shard, shard.state_dict()),
    ]:
        torch.save(saved, folder / f"{rank}.pt")
        owner.load_state_dict(torch.load(folder / f"{rank}.pt", weights_only=True))


def saves_touch_only_their_own_files(rank, group, folder):
    def run(name, **options):
        fit(never_whole(group), shrink=False, group=group, checkpoint=folder / name, **options)
        return sorted(file.name for file in folder.glob("*.share"))

    others = run("run-0.5", steps=1)
    moved = run("run-0", steps=1)
    if rank == 0:
        (folder / "run-0").rename(folder / "moved")
    dist.barrier()
    with mock.patch.dict(pathnet.fit.__globals__, CHECKPOINT_SECONDS=0):
        files = run("run-0", callback=lambda result: result.steps == 100)
        assert set(others) < set(moved) < set(files)
        assert len(files) == 3 * group.size()
        dist.barrier()
        full_disk = mock.patch("os.fsync", side_effect=OSError("no space") if rank else None)
        with full_disk, pytest.raises(OSError, match="no space"), pytest.warns(match="goes on"):
            run("run-0", resume=True)
    assert sorted(file.name for file in folder.glob("*.share")) == files
    assert len(run("run-0", resume=True)) == len(files)

    dist.barrier()
    if rank == 0:
        (folder / others[-1]).write_bytes((folder / others[0]).read_bytes())
    dist.barrier()
    with pytest.raises(ValueError, match=r"not the shar[ed] that the index"):
        run("run-0.5", steps=1, resume=True)


def everything(rank, group, folder):
    warnings.filterwarnings("ignore", ".*drift apart")
    steps_match(rank, group)
    fits_match(rank, group, folder)
    hooks_are_left_behind(group)
    fewer_neurons_than_ranks(group, folder)
    saves_touch_only_their_own_files(rank, group, folder / "saves")
    if state._has_protocol():
        distributed_checkpoints(rank, group, folder)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_give_what_one_process_gives(tmp_path, ranks):
    spawn(everything, ranks, tmp_path)


def never_whole(group):
    torch.manual_seed(0)
    return pathnet.shard(TwoLayerReLU(64, 41, output_bias=True, device="meta"), group)


def killed(rank, group, folder):
    pathnet.fit.__globals__["CHECKPOINT_SECONDS"] = 0
    fit(
        seeded(),
        group=group,
        shrink=False,
        checkpoint=folder / "whole",
        callback=lambda r: r.steps == 100,
    )
    fit(never_whole(group), group=group, shrink=False, checkpoint=folder / "unbroken")

    def die(result):
        if result.steps == 100 and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    fit(never_whole(group), group=group, shrink=False, checkpoint=folder / "shards", callback=die)


def resumed(rank, group, folder):
    options = {"group": group, "shrink": False, "resume": True}
    assert fit(never_whole(group), checkpoint=folder / "shards", **options).history.step == [
        50,
        100,
        150,
        200,
    ]
    result = fit(seeded(), checkpoint=folder / "whole", **options)
    assert objective(result.layer) == pytest.approx(
        objective(fit(seeded(), shrink=False).layer), rel=0.02
    )


@pytest.mark.slow
def test_a_killed_rank_ends_the_others_and_other_ranks_resume(tmp_path):
    assert start(killed, 2, tmp_path)[0] == [1, -signal.SIGKILL]
    spawn(resumed, 3, tmp_path)
    found = [objective(pathnet.load_layer(tmp_path / name)) for name in ("shards", "unbroken")]
    assert found[0] == pytest.approx(found[1], rel=0.02)
    assert len(list(tmp_path.glob("shards.*"))) == 3


def test_a_shard_and_an_optimiser_that_release_0_3_pickled_still_work():
    saved = torch.load(FIXTURES / "shard_and_optimizer_0.3.pt", weights_only=False)
    with pytest.raises(ValueError, match="one rank's shard"):
        pathnet.FusedAdam(saved["shard"])
    weight = saved["shard"].state_dict()["hidden_weight"]
    assert not state._has_protocol() or weight.global_shape == (5, 3)
    x = torch.linspace(-1, 1, 12).view(4, 3)
    saved["optimizer"].train_step(x, x[:, 0])
    assert_close(list(saved["optimizer"].layer.parameters()), saved["after"])


def test_format_2_still_opens():
    """The files are a `killed` run's "unbroken" checkpoint."""
    layer = pathnet.load_layer(FIXTURES / "format_2" / "unbroken")
    assert (layer.width, layer.output_bias.shape) == (41, (1,))
    assert objective(layer) < 0.5


@pytest.mark.filterwarnings("ignore:.*drift apart")
def test_format_2_resumes_and_its_files_are_checked(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_2", tmp_path / "run")
    first, second = sorted(folder.glob("*.share"))
    with pytest.raises(ValueError, match=r"only one rank's shar[ed]"):
        pathnet.load_layer(first)
    content = second.read_bytes()
    second.unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks its shar[ed]"):
        pathnet.load_layer(folder / "unbroken")
    second.write_bytes(content)
    before = pathnet.load_layer(folder / "unbroken")
    result = fit(seeded(), shrink=False, checkpoint=folder / "unbroken", resume=True)
    assert_close(result.layer.weights, before.weights)
    assert [file.name for file in folder.iterdir()] == ["unbroken"]


@pytest.mark.slow
def test_torchrun_just_works():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = "-m", "pathnet", "train", "--width", "201", "--steps", "300"
    result = call(*torchrun, *flags, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout.count("test accuracy") == result.stderr.count(" 0/300") == 1
