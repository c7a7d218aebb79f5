"""The manual's Python snippets run, page by page, and its links lead somewhere."""

import doctest
import importlib
import inspect
import operator
import pkgutil
import re
import runpy

import pytest
import torch

import pathnet
from tests.test_packaging import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    script = tmp_path / "page.py"  # a file, since `fuse` reads a module's source
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    runpy.run_path(str(script))
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_public_name_and_its_true_signature():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in pathnet.__all__ if not re.search(rf"`{name}\b", text)] == []
    first_column = " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))
    for name, documented in re.findall(r"`([\w.]+)(\(.*?\))`", first_column):
        parameters = inspect.signature(operator.attrgetter(name)(pathnet)).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        assert documented == str(inspect.Signature(bare)), name


MODULES = [
    m.name for m in pkgutil.walk_packages(pathnet.__path__, "pathnet.") if "__main__" not in m.name
]


@pytest.mark.parametrize("name", [*MODULES, "pathnet.kernels.planning.overrides"])
def test_docstring_examples(name, tmp_path, monkeypatch):
    """They may use `torch`, `nn` and pathnet's public names."""
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    names = {each: getattr(pathnet, each) for each in pathnet.__all__}
    names |= {"torch": torch, "nn": torch.nn, **vars(module), "data": pathnet.data}
    assert doctest.testmod(module, globs=names).failed == 0
