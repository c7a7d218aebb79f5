"""A patch of PyTorch's code, or of a model's class, is honoured before and after `fuse`."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import pathnet
from tests.pathnet.models import MODELS, Own, mlp, on_numbers, results
from tests.pathnet.test_fuse import CLOSE, fused_calls, twins  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:fuse changed nothing")


def bent(owner, name):
    """A patch that looks like the original, and changes each tensor that it returns."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patch(*args, **kwargs):
        y = original(*args, **kwargs)
        return y + 0.1 * y.cos() if isinstance(y, torch.Tensor) and y.is_floating_point() else y

    return mock.patch.object(owner, name, patch)


class ShiftedLinear(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        y = function(*args, **kwargs or {})
        return y + 0.1 if function is F.linear else y


MODULES = (nn.Linear, nn.ReLU, nn.Dropout)
TARGETS = [
    *((cls, method) for cls in MODULES for method in ("forward", "__call__")),
    *((F, name) for name in ("linear", "relu", "dropout")),
    *((owner, name) for owner in (torch, torch.Tensor) for name in ("relu", "relu_")),
    (nn.Module, "_call_impl"),
]
PATCHES = {
    **{f"{o.__name__}.{name}": functools.partial(bent, o, name) for o, name in TARGETS},
    "a function mode": ShiftedLinear,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_patch_of_pytorch_is_honoured(name, fused_calls):  # noqa: F811
    (plain, fused_before), (_, call, blocks) = twins(name), MODELS[name]
    norm = pathnet.total_path_norm(plain)
    for target, patch in PATCHES.items():
        with patch(), pathnet.use_route("dense"):
            pathnet.fuse(fused_under := copy.deepcopy(plain))
            expected = results(plain, call)
            for model in (fused_before, fused_under):
                assert_close(results(model, call), expected, **CLOSE, msg=target)
    fused_calls.reset_mock()
    assert_close(results(fused_before, call), results(plain, call), **CLOSE)
    assert fused_calls.call_count == len(blocks)
    assert pathnet.total_path_norm(fused_before) == norm


@pytest.mark.parametrize("name", MODELS)
def test_a_patch_of_the_owners_class_is_honoured(name):
    (plain, fused_before), (_, call, (first, *_)) = twins(name), MODELS[name]
    cls, unpatched = type(plain.get_submodule(first.rpartition(".")[0])), results(plain, call)
    for method in {"forward", "_ff_block"} & set(dir(cls)):
        with bent(cls, method):
            pathnet.fuse(fused_under := copy.deepcopy(plain))
            expected = results(plain, call)
            assert not torch.allclose(expected[0], unpatched[0], **CLOSE)
            for model in (fused_before, fused_under):
                assert_close(results(model, call), expected, **CLOSE, msg=method)


def test_the_report_the_plan_and_convert_name_the_patch():
    pathnet.fuse(model := mlp().eval())
    with bent(F, "linear"):
        assert pathnet.fuse(Own()).skipped == {"up": "F.linear has been patched"}
        assert pathnet.plan_for(model, torch.ones(2, 8)).reason == "F.linear has been patched"
        with pytest.warns(UserWarning, match="replaced nothing: .*F.linear has been patched"):
            pathnet.convert(mlp())


@pytest.mark.parametrize("key", ["weight", "bias"])
def test_a_tensor_that_hides_a_parameter_is_honoured(key):
    plain, fused = twins("mlp")
    for model in (plain, fused):
        vars(model[5])[key] = 2 * getattr(model[5], key)
    with pathnet.use_route("dense"):
        assert_close(on_numbers(fused), on_numbers(plain), **CLOSE)


def test_a_default_device_is_no_patch(fused_calls):  # noqa: F811
    with torch.device("cpu"):
        model = Own()
        assert pathnet.fuse(model).fused == ["up"]
        on_numbers(model)
    assert fused_calls.call_count == 1


def test_a_sequential_that_iterates_in_its_own_way_keeps_its_code():
    class Skipping(nn.Sequential):
        def __iter__(self):
            return (module for module in super().__iter__() if not isinstance(module, nn.ReLU))

    model = Skipping(*mlp()[5:])
    expected = on_numbers(model)
    assert not pathnet.fuse(model).fused
    assert_close(on_numbers(model), expected)
