"""Installing with plain pip, and running outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USE = """
import runpy, sys, torch, pathnet
assert sys.argv[1] in pathnet.__file__
layer, (x, *_) = pathnet.TwoLayerReLU(64, 9), pathnet.data.load("digits")
for _ in range(2):
    layer(x).sum().backward()
    layer.path_norm()
assert not {"triton", "matplotlib", "pooch", "sklearn", "kernels"} & set(sys.modules)
print(pathnet.backend_for(x))
for script in sys.argv[2:]:
    runpy.run_path(script)
    sys.argv[1:] = ["--version"]
    runpy.run_module("pathnet", run_name="__main__")
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def checkout(tmp_path):
    ignore = shutil.ignore_patterns(".[!c]*", "*.so", "*.log", "*.egg-info", "__pycache__", "build")
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignore)


def install_and_use(source, tmp_path, *scripts, **environment):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source]
    call(*install, env={**os.environ, **environment})
    environment = {**os.environ, "PYTHONPATH": str(site)}
    use = sys.executable, "-W", "always", "-c", USE, site, *scripts
    return call(*use, cwd=tmp_path, env=environment)


def built(checkout, *flags):
    call(sys.executable, "-m", "build", *flags, checkout)
    return max((checkout / "dist").iterdir(), key=lambda path: path.suffix == ".whl")


@pytest.fixture
def unoptimised(monkeypatch):
    """Packaging is under test, and optimising would take most of the time."""
    monkeypatch.setenv("CXX", f"""sh -c '"$@" -O0' - {os.environ.get("CXX", "c++")}""")


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(checkout, tmp_path, unoptimised):
    wheel = built(checkout, "--no-isolation")  # the other installations are isolated
    assert "-py3-none-" in wheel.name
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as sdist:
        held = {Path(*Path(name).parts[1:]) for name in sdist.getnames()}
    folders = ".ci", "benchmarks", "csrc", "docs", "examples", "kernels", "tests"
    needed = [path for name in folders for path in (checkout / name).rglob("*") if path.is_file()]
    assert [path for path in needed if path.relative_to(checkout) not in held] == []
    printed = install_and_use(wheel, tmp_path, ROOT / ".ci/check_wheel.py").stdout
    assert printed == f"cpu\npathnet {wheel.name.split('-')[1]}\n"


@pytest.mark.full
def test_an_sdist(checkout, tmp_path):
    assert install_and_use(built(checkout, "--sdist"), tmp_path).stdout == "cpu\n"


@pytest.mark.full
def test_the_sdists_own_tests_run_in_it(checkout, tmp_path):
    shutil.unpack_archive(built(checkout, "--sdist", "--no-isolation"), tmp_path / "unpacked")
    (source,) = (tmp_path / "unpacked").iterdir()
    environment = {**os.environ, "PATHNET_LIBRARY_DIR": str(ROOT / "kernels")}
    chosen = "test_imports_run_one_way or test_released or README"  # it collects them all
    call(sys.executable, "-m", "pytest", "-k", chosen, cwd=source, env=environment)


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--editable"]], ids=["copied", "editable"])
def test_a_clone_without_links(checkout, tmp_path, unoptimised, flags):
    (checkout / "pathnet/kernels").unlink(missing_ok=True)
    (checkout / "pathnet/kernels").write_text("../kernels")
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *flags]
    call(*install, checkout, env={**os.environ, "NVCC": "no-such-nvcc"})
    # -S leaves out the hook of this Python's own editable pathnet.
    script = f"import site; site.addsitedir({str(site)!r}){USE}"
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    use = sys.executable, "-S", "-c", script, checkout if flags else site
    assert call(*use, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}).stdout == "cpu\n"


@pytest.mark.full
def test_a_git_url(checkout, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        call("git", *command, cwd=checkout)
    assert install_and_use(f"git+{checkout.as_uri()}", tmp_path).stdout == "cpu\n"


@pytest.mark.slow
def test_with_no_compiler_it_warns_once_and_runs(checkout, tmp_path):
    result = install_and_use(checkout, tmp_path, CXX="no-such-c++", NVCC="no-such-nvcc")
    assert result.stdout == "reference\n"
    assert result.stderr.count("`no-such-c++` was not found") == 1
