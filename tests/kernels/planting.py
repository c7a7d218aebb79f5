"""Changing one piece of a Triton kernel's source, for as long as a test lasts."""

import ast
import importlib
import sys
import tempfile
from contextlib import contextmanager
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
        if isinstance(right, launch.Kernel):  # which others hold by now
            patch = mock.patch.object(right, "jit", faulty.jit)
        else:
            patch = mock.patch.object(module, changed.name, faulty)
        with patch, _hashed_afresh():
            yield


@contextmanager
def _hashed_afresh():
    """Triton keeps each function's hash, which covers those that it calls, and finds code by it."""

    def forget():
        own = [each for name, each in sys.modules.items() if name.startswith(launch.__package__)]
        for value in (value for module in own for value in vars(module).values()):
            function = value.jit if isinstance(value, launch.Kernel) else value
            if isinstance(function, triton.JITFunction):
                function.hash, function.used_global_vals = None, {}

    forget()
    try:
        yield
    finally:
        forget()
