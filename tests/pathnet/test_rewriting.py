"""A hand-written forward is fused where its source shows a block, and is right either way."""

import copy
import gc
import linecache
import random
import textwrap

import pytest
import torch
import torch.nn.functional as F  # noqa: F401
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint  # noqa: F401

import pathnet
from tests.pathnet.test_fuse import fused_calls  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:fuse changed nothing")


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 6), nn.Linear(6, 6)
        self.act, self.drop, self.tanh = nn.ReLU(), nn.Dropout(0.3), nn.Tanh()
        self.rate, self.kept = 0.2, torch.zeros(())


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return (4 * h).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.fixture
def written(monkeypatch):
    """Makes a model whose forward has these statements, as a notebook's cell would."""

    def model_of(body):
        lines = textwrap.indent(body.replace("; ", "\n"), " " * 8)
        source = f"class Net(Parts):\n    def forward(self, x):\n{lines}\n"
        name, scope = f"<cell {hash(source)}>", dict(globals())
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), scope)
        return scope["Net"]()

    return model_of


def observed(model):
    torch.manual_seed(1)
    x = torch.randn(5, 6, requires_grad=True)
    y = model(x + 0)
    y.square().sum().backward()
    return y, model.kept, [t.grad for t in (x, *model.parameters())], torch.rand(1)


REWRITTEN = [
    "return self.down(torch.relu(self.up(x)))",
    "return self.down(self.up(x).relu_())",
    "return x + self.down(self.drop(self.act(self.up(x))))",
    "x = F.relu(self.up(x), inplace=True); x = self.down(x); return F.log_softmax(x, 1)",
    "h = self.up(x); h = self.drop(h); h = h.relu(); return self.down(h).tanh()",
    "a = self.up(x); b = nn.functional.relu(a); c = self.down(b); return c * x",
    "h = F.dropout(self.up(x).relu(), p=self.rate, training=self.training); return self.down(h)",
    "h = F.dropout(self.act(self.up(x)), 0.5, False); return self.down(h)",
    "for _ in range(1):;     x = self.down(self.act(self.up(x))); return x",
    "y = x + 1; h = self.act(self.up(x)); y += self.down(h); return y",
    "with torch.autocast('cpu'):;     return self.down(self.act(self.up(x))).float()",
    "with torch.no_grad():;     y = self.down(self.act(self.up(x))); return y * x",
    "self.kept = self.down(self.act(self.up(x))); return 2 * self.kept",
]
LEFT_ALONE = [
    "h = self.act(self.up(x)); return self.down(h) + h",
    "h = self.up(x); y = self.down(h.relu()); return y + h",
    "self.kept = self.act(self.up(x)); return self.down(self.kept)",
    "h = self.kept = self.act(self.up(x)); return self.down(h)",
    "return self.down(h := self.act(self.up(x))) * h",
    "h = self.act(self.up(x)); h.register_hook(torch.neg); return self.down(h)",
    "h = self.act(self.up(x)); f = lambda: h; return self.down(h) + f()",
    "h = self.act(self.up(x)); y = self.down(h); return y + locals()['h']",
    "h = self.act(self.up(x)); return x.mul_(2) + self.down(h)",
    "with torch.no_grad():;     h = self.act(self.up(x)); return self.down(h)",
    "h = self.act(self.up(x)); with torch.autocast('cpu'):;     return self.down(h).float()",
    "return self.down(RoundThrough.apply(self.up(x).relu()))",
    "return self.down(self.up(x).relu().detach())",
    "return self.down(self.tanh(self.up(x))).relu()",
    "F = type('F', (), {'relu': torch.tanh}); return self.down(F.relu(self.up(x)))",
    "h = self.up(x).relu(); return checkpoint(self.down, h, use_reentrant=True)",
    "return checkpoint(lambda x: self.down(self.up(x).relu()), x, use_reentrant=True)",
]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("body", REWRITTEN + LEFT_ALONE)
def test_a_forward(body, named, written, fused_calls):  # noqa: F811
    model = written(body)
    if "x.mul_" in body:
        model.up.requires_grad_(False)
    expected = observed(copy.deepcopy(model))
    report = pathnet.fuse(model, blocks={"": ("up", "down")} if named else None)
    with pathnet.use_route("formula"):  # which rounds and draws dropout as the modules do
        assert_close(observed(model), expected)
    assert len(report.fused) == fused_calls.call_count == (body in REWRITTEN)
    if named or body in REWRITTEN:
        norm = pathnet.functional.path_norm(model.up.weight, model.up.bias, model.down.weight)
        assert_close(pathnet.total_path_norm(model), norm)
    if body in LEFT_ALONE:
        assert ("counts in the norm" if named else "blocks=") in str(report)


def test_random_forwards(written, fused_calls):  # noqa: F811
    """Each is a block's three steps, spread over statements, among others that may interfere."""
    draw, fused = random.Random(0), 0
    others = ["self.tanh({})", "self.drop({})", "F.dropout({}, self.rate)", "({} + a)", "(b * {})"]
    for _ in range(100):
        lines, value = ["a = x + 1", "b = x * 2"], "x"
        relu = draw.choice(["self.act({})", "{}.relu()", "F.relu({})"])
        for step in ("self.up({})", relu, "self.down({})"):
            for form in [step, *draw.sample(others, draw.random() < 0.3)]:
                value = form.format(value)
                if draw.random() < 0.6:
                    lines.append(f"{(name := draw.choice('abxhh'))} = {value}")
                    interference = f"self.kept = self.drop({draw.choice('abx')})"
                    if draw.random() < 0.1:
                        lines.append(interference)
                    value = name
        body = "; ".join([*lines, f"return {value} + {draw.choice('abx1')}"])
        model = written(body)
        expected = observed(copy.deepcopy(model))
        fused += len(pathnet.fuse(model).fused)
        assert_close(observed(model), expected, msg=body)
        assert fused_calls.call_count == fused
    assert 20 < fused < 80


@pytest.mark.parametrize("edited", ["", "return self.down(self.act(self.up(2 * x)))"])
def test_a_source_that_is_missing_or_was_edited_is_not_rewritten(edited, written):
    model = written("return self.down(self.act(self.up(x)))")
    lines = linecache.cache[type(model).forward.__code__.co_filename][2]
    lines[2:] = [f"        {edited}\n"]
    assert "source of its code is missing, or has changed" in str(pathnet.fuse(model))


def test_a_decorated_forward_gets_a_hint():
    class Net(Parts):
        @torch.no_grad()
        def forward(self, x):
            return self.down(self.act(self.up(x)))

    assert "has a decorator; if it is a block, name it with blocks=" in str(pathnet.fuse(Net()))


def test_a_closure_a_default_and_super_still_work():
    scale = 3

    class Base(Parts):
        def forward(self, x):
            return x + 1

    class Net(Base):
        def forward(self, x, shift=2, *, flip=-1):
            return flip * scale * self.down(self.act(self.up(super().forward(x)))) + shift

    model, x = Net(), torch.randn(4, 6)
    expected = model(x), model(x=x, shift=0, flip=1)
    assert pathnet.fuse(model).fused == ["up"]
    assert_close((model(x), model(x=x, shift=0, flip=1)), expected)
    scale, model.act = 0, nn.Tanh()
    assert model(x).eq(2).all()


def test_neither_fuse_nor_the_norm_calls_the_model(written):
    model = written("1 / 0; return self.down(self.act(self.up(x)))")
    assert pathnet.fuse(model).fused == ["up"]
    assert pathnet.total_path_norm(model) > 0


SOURCE = """import torch
from tests.pathnet.test_rewriting import Parts
relu = torch.{relu}
class Net(Parts):
    def forward(self, x, shift={shift}):
        return self.down(relu(self.up(x))){end} + shift
"""


def reload_in_place(old, new):
    """As IPython's %autoreload does."""
    old.forward.__globals__["relu"] = new.forward.__globals__["relu"]
    old.forward.__code__, old.forward.__defaults__ = new.forward.__code__, new.forward.__defaults__


def replace_the_method(old, new):
    old.forward = new.forward


def move_the_instances(old, new):
    """%autoreload does this too, and later edits then reach only the new class."""
    for instance in gc.get_referrers(old):
        if type(instance) is old:
            instance.__class__ = new


@pytest.mark.parametrize("fuse_again", [False, True])
@pytest.mark.parametrize("reload", [reload_in_place, replace_the_method, move_the_instances])
@pytest.mark.parametrize("edit", [{"end": ".sigmoid()"}, {"shift": 100}, {"relu": "sigmoid"}])
def test_a_reloaded_forward_runs(edit, reload, fuse_again, tmp_path, fused_calls):  # noqa: F811
    def load(**changes):
        file = tmp_path / "net.py"
        file.write_text(SOURCE.format(**{"relu": "relu", "shift": 0, "end": "", **changes}))
        exec(compile(file.read_text(), str(file), "exec"), scope := {})
        return scope["Net"]

    net = load()
    plain, x = net(), torch.randn(4, 6)
    model = copy.deepcopy(plain)
    assert pathnet.fuse(model).fused
    before = model(x)
    reload(net, load(**edit))
    if fuse_again:
        pathnet.fuse(model)
    fused_calls.reset_mock()
    with pathnet.use_route("dense"):
        assert_close(model(x), plain(x))
    assert not torch.allclose(plain(x), before)
    assert fused_calls.call_count == ("relu" not in edit)
    assert model.__reduce_ex__(2)[1] == (type(plain),)
    assert type(pathnet.unfuse(model)) is type(plain)


@pytest.mark.parametrize("own_class", ["type(self)", "self.__class__"])
def test_a_forward_that_uses_its_class_keeps_it(own_class, written):
    model = written(f"return self.down(self.act(self.up(x))) * ({own_class} is Net)")
    assert "uses the module's class" in pathnet.fuse(model).skipped["up"]
    assert model(torch.ones(1, 6)).any()
    assert pathnet.total_path_norm(model) > 0
