"""Fused kernels for wide two-layer ReLU networks with path-norm regularisation."""

# __init__.pyi lists the public names, for type checkers and for this file. The layer loads now,
# with its operators, and each other name on first use.

import ast
import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

# In a checkout this is a link to ../kernels. An sdist has no links, and nor has git on Windows.
if not (_link := Path(__file__).with_name("kernels")).is_dir():
    _spec = ModuleSpec("pathnet.kernels", None)
    _spec.submodule_search_locations = [str(_link.parents[1] / "kernels")]
    sys.modules[_spec.name] = globals()["kernels"] = module_from_spec(_spec)

from pathnet import kernels, layer, moved  # noqa: F401

__version__ = "0.4.0"

_HOMES = {
    name.name: str(statement.module)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for name in statement.names
    if not name.asname
}
__all__ = sorted(_HOMES)

moved.register()
kernels.__getattr__ = moved.submodules(kernels.__name__)  # it has no __init__.py to say so


def __getattr__(name: str) -> Any:
    if _HOMES.get(name, __name__) == __name__:
        return moved.submodules(__name__)(name)
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
