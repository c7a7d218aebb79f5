"""Changing one piece of a Triton kernel's source, for as long as a test lasts."""

import ast
import importlib
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import triton

from pathnet.kernels.triton import launch


@contextmanager
def planted(module_name, old, new):
    """`old` must stand exactly once in that module of kernels/triton/."""
    module = importlib.import_module(f"{launch.__package__}.{module_name}")
    source = Path(module.__file__).read_text()
    assert source.count(old) == 1, (module_name, old)
    line, tree = source[: source.index(old)].count("\n") + 1, ast.parse(source.replace(old, new))
    (changed,) = (node for node in tree.body if node.lineno <= line <= node.end_lineno)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:  # Triton reads its source
        Path(file.name).write_text(ast.unparse(changed))
        defined, right = {}, getattr(module, changed.name)
        exec(compile(Path(file.name).read_text(), file.name, "exec"), vars(module), defined)
        faulty = defined[changed.name]
        with ExitStack() as stack:
            if isinstance(right, launch.Kernel):  # which others hold by now
                stack.enter_context(mock.patch.object(right, "jit", faulty.jit))
            else:
                for each in _modules():
                    if vars(each).get(changed.name) is right:
                        stack.enter_context(mock.patch.object(each, changed.name, faulty))
            stack.enter_context(_compiled_afresh())
            yield


def _modules():
    return [each for name, each in sys.modules.items() if name.startswith(launch.__package__)]


@contextmanager
def _compiled_afresh():
    """Set aside all compiled code, and each function's hash, which covers those that it calls."""
    values = {id(each): each for module in _modules() for each in vars(module).values()}.values()
    with ExitStack() as stack:
        for value in values:
            if isinstance(value, launch.Kernel | launch.Launcher):
                stack.enter_context(mock.patch.object(value, "cache", {}))
            function = value.jit if isinstance(value, launch.Kernel) else value
            if isinstance(function, triton.JITFunction):
                fresh = {"hash": None, "used_global_vals": {}}
                fresh["device_caches"] = defaultdict(function.create_binder)
                stack.enter_context(mock.patch.multiple(function, **fresh))
        yield
