"""However a fused model is copied or wrapped, the copy runs its own weights."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import pathnet
from tests.pathnet.models import MODELS, Own, mlp, on_numbers, results
from tests.pathnet.test_fuse import CLOSE, fused_calls, twins  # noqa: F401


def module_by_module(copy_one):
    """A copier whose modules share their attributes, apart from parameters and children."""

    def copier(module):
        twin = copy_one(module)
        vars(twin)["_parameters"] = dict(module._parameters)
        vars(twin)["_modules"] = {name: copier(child) for name, child in module._modules.items()}
        return twin

    return copier


def with_same_attributes(module, cls=None):
    """As in learn2learn's clone_module."""
    twin = module.__new__(cls or type(module))
    twin.__dict__ = module.__dict__.copy()
    return twin


def as_subclass(module):
    """As in higher's monkeypatch."""
    forward = type(module).forward

    class Functional(type(module)):
        def forward(self, *args, **kwargs):
            return forward(self, *args, **kwargs)

    return with_same_attributes(module, Functional)


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_its_forward(model):
    return pickle.loads(pickle.dumps(model.forward)).__self__


COPIERS = {
    "deepcopy": copy.deepcopy,
    "torch.save": through_a_file,
    "pickle": lambda model: pickle.loads(pickle.dumps(model, pickle.HIGHEST_PROTOCOL)),
    "a pickled method": through_its_forward,
    "AveragedModel": lambda model: torch.optim.swa_utils.AveragedModel(model).module,
    "copy.copy": module_by_module(copy.copy),
    "DataParallel": module_by_module(lambda module: module._replicate_for_data_parallel()),
    "learn2learn": module_by_module(with_same_attributes),
    "higher": module_by_module(as_subclass),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_copy_runs_its_own_weights(name, fused_calls):  # noqa: F811
    (plain, fused), (_, call, blocks) = twins(name), MODELS[name]
    original = results(plain, call)
    for how, copier in COPIERS.items():
        copies = copier(plain), copier(fused)
        for module in (module for twin in copies for module in twin.modules()):
            for key, weight in module.named_parameters(recurse=False):
                module._parameters[key] = nn.Parameter(weight.detach().flip(0))
        fused_calls.reset_mock()
        with pathnet.use_route("dense"):
            found, expected = results(copies[1], call), results(copies[0], call)
        assert_close(found, expected, **CLOSE, msg=how)
        assert not torch.allclose(expected[0], original[0], **CLOSE), how
        assert fused_calls.call_count == (0 if how == "higher" else len(blocks)), how
    assert_close(results(fused, call), original, **CLOSE)


@pytest.mark.parametrize("name", ["mlp", "decoder", "own"])
def test_functional_calls_run_the_given_weights(name):
    plain, fused = twins(name)
    others = {key: weight.detach().flip(0) for key, weight in plain.named_parameters()}

    def run(model):
        count = 1 + (name == "decoder")
        return torch.func.functional_call(model, others, (torch.ones(2, 5, 8).cumsum(2),) * count)

    assert_close(run(fused), run(plain), **CLOSE)


def test_a_new_module_of_the_same_class_is_not_fused():
    pathnet.fuse(model := mlp())
    assert type(model[5:]) is type(type(model)()) is nn.Sequential
    assert isinstance(pathnet.TwoLayerReLU.from_sequential(model[5:]), pathnet.TwoLayerReLU)


def test_cloudpickle_sends_a_local_class_with_the_model():
    class Local(nn.Sequential):
        pass

    pathnet.fuse(model := Local(*mlp()).eval())
    twin = pickle.loads(pytest.importorskip("cloudpickle").dumps(model))
    assert_close(on_numbers(twin), on_numbers(model))
    assert type(twin) is type(model)


class Rebuilt(Own):
    def __reduce__(self):
        return type(self), (), self.__dict__


def test_a_module_that_pickles_itself_still_does():
    pathnet.fuse(model := Rebuilt().eval())
    assert_close(on_numbers(pickle.loads(pickle.dumps(model))), on_numbers(model))


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("unfuse_first", [False, True])
def test_a_parametrization_of_the_owner_comes_and_goes(fuse_first, unfuse_first, fused_calls):  # noqa: F811
    def apply(steps, in_order):
        for step in steps if in_order else reversed(steps):
            step(model)
            assert_close(on_numbers(copy.deepcopy(model)), expected)

    model = Own().eval()
    model.gain, expected = nn.Parameter(torch.ones(1)), on_numbers(model)
    register, remove = parametrize.register_parametrization, parametrize.remove_parametrizations
    apply([pathnet.fuse, lambda m: register(m, "gain", nn.Tanh())], fuse_first)
    assert fused_calls.call_count == 1 + fuse_first
    apply([pathnet.unfuse, lambda m: remove(m, "gain")], unfuse_first)
    assert type(model) is Own


def test_fusing_again_after_accelerate_has_come_and_gone(fused_calls):  # noqa: F811
    from accelerate import hooks

    pathnet.fuse(model := mlp().eval())
    hooks.add_hook_to_module(model, hooks.ModelHook())
    hooks.remove_hook_from_module(pathnet.unfuse(model))
    assert pathnet.fuse(model).fused == ["0", "5"]
    on_numbers(model)
    assert fused_calls.call_count == 2
    assert "forward" not in vars(model)


def test_a_class_that_allows_no_subclass_is_skipped():
    class Final(nn.Sequential):
        def __init_subclass__(cls):
            raise ValueError("already registered")

    report = pathnet.fuse(nn.ModuleList([Final(*mlp()[5:]), Own()]))
    assert report.skipped == {"0.0": "Final cannot be subclassed: already registered"}
