"""Hooks csrc/build.py into setuptools. The metadata is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildLibraries(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        folder = Path("kernels") if in_place else Path(self.build_lib, "pathnet", "kernels")
        # A failure is not fatal: pathnet then warns once and runs on PyTorch.
        runpy.run_path("csrc/build.py")["build"](folder)


class AnyPythonWheel(bdist_wheel):
    """The libraries have a plain C interface, so one wheel serves every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("pathnet.kernels.libraries", sources=[], optional=True)],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
