"""Imports run one way, little loads with the layer, and old import paths still lead somewhere."""

import ast
import importlib
import pydoc
import subprocess
import sys
import zipfile

import pytest

import pathnet
from pathnet import moved
from tests.conftest import ROOT

LEVELS = [
    "moved io",
    "kernels",
    "dispatch",
    "functional",
    "layer",
    "hooks data",
    "sharding modules",
    "optim",
    "training tuning",
    "theory",
    "analysis",
    "sklearn experiments",
    "cli",
    "__main__",
]
"""Each part of the package may import only those on earlier lines."""

FILES = [*(ROOT / "pathnet").glob("**/*.py"), *(ROOT / "kernels").glob("**/*.py")]
SOURCES = {
    ".".join(("pathnet", *file.relative_to(ROOT).with_suffix("").parts))
    .replace("pathnet.pathnet", "pathnet")
    .removesuffix(".__init__"): ast.parse(file.read_bytes())
    for file in FILES
}


def imported_by(name):
    """In functions and for type checkers too. A public name counts as its own module."""
    found = set()
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            for part in node.names:
                whole = f"{node.module}.{part.name}"
                assert not moved.new_name(whole), f"{name} imports by the old name {whole}"
                home = pathnet._HOMES.get(part.name) if node.module == "pathnet" else None
                found.add(whole if whole in SOURCES else home or node.module)
        elif isinstance(node, ast.Import):
            found |= {part.name for part in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pathnet":
            found.add(pathnet._HOMES.get(node.attr))
    return found & SOURCES.keys() - {"pathnet", name}


def test_imports_run_one_way():
    imports = {name: imported_by(name) for name in SOURCES if name != "pathnet"}
    level = {part: index for index, line in enumerate(LEVELS) for part in line.split()}
    upward = [
        (name, other)
        for name, others in imports.items()
        for other in others
        if (a := name.split(".")[1]) != (b := other.split(".")[1]) and level[b] >= level[a]
    ]
    assert upward == []


def test_the_layer_loads_alone_and_the_rest_on_first_use():
    script = """
import sys, torch, pathnet
def parts():
    return {name.split(".")[1] for name in sys.modules if name.startswith("pathnet.")}
pathnet.TwoLayerReLU(3, 4)(torch.ones(20, 3), return_path_norm=True)[1].backward()
assert parts() == {"kernels", "dispatch", "functional", "layer", "moved"}, parts()
assert "fit" in dir(pathnet) and not hasattr(pathnet, "fits") and "torch._dynamo" not in sys.modules
assert pathnet.training.losses.Hinge is pathnet.optim.losses.Hinge is pathnet.Hinge
assert "theory" not in parts()
assert pathnet.models.fuse is pathnet.fuse and pathnet.kernels.plan.Plan is pathnet.Plan
assert pathnet.layer.plan_for is pathnet.plan_for and not hasattr(pathnet.layer, "plan")
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_help_and_type_checkers_see_every_name():
    names = {}
    exec((ROOT / "pathnet/__init__.pyi").read_text(), names)
    assert sorted(names["__all__"]) == pathnet.__all__
    assert all(names[name] is getattr(pathnet, name) for name in pathnet.__all__)
    text = pydoc.plain(pydoc.render_doc(pathnet))
    assert [n for n in pathnet.__all__ if f" {n}(" not in text] == ["data", "functional"]


@pytest.mark.slow
def test_an_editor_completes_each_name_and_shows_its_signature(tmp_path, monkeypatch):
    jedi = pytest.importorskip("jedi")
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    options = {"project": jedi.Project(ROOT), "environment": jedi.InterpreterEnvironment()}
    offered = jedi.Script("import pathnet\npathnet.", **options).complete()
    assert {completion.name for completion in offered} >= set(pathnet.__all__)
    for name, argument in [("TwoLayerReLU", "width"), ("fit", "penalty"), ("fuse", "model")]:
        signature, *_ = jedi.Script(f"import pathnet\npathnet.{name}(", **options).get_signatures()
        assert argument in [parameter.name for parameter in signature.params]


@pytest.mark.slow
def test_the_package_imports_from_a_zip_of_its_python_files(tmp_path):
    """It has no entries for folders, no stub and no native library."""
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        for file in FILES:
            path = file.relative_to(ROOT)
            if path.parts[:2] != ("pathnet", "kernels"):
                archive.write(file, path if path.parts[0] == "pathnet" else "pathnet" / path)
    script = """
import sys; sys.path.insert(0, "code.zip")
import torch, pathnet
from pathnet import *
assert "code.zip" in pathnet.__file__ and "code.zip" in pathnet.kernels.reference.__file__
layer, x = TwoLayerReLU(100, 2000), torch.rand(100, 100)
torch.testing.assert_close(layer(x, return_path_norm=True)[0], layer.to_sequential()(x))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("old", "new"), [*moved.OLD_NAMES.items(), ("codes.search", "theory.codes.search")]
)
def test_an_old_import_path_gives_the_module_itself(old, new):
    module = importlib.import_module(f"pathnet.{old}")
    assert module is importlib.import_module(f"pathnet.{new}")
    assert module.__spec__.name == module.__name__ == f"pathnet.{new}"
