"""Each way of installing, from a copy of the sources into a new environment that has torch."""

import os
import re
import shutil
import sys
import tarfile
import venv
from pathlib import Path

import pytest
import torch
from support.processes import ROOT, run

from torch_gpuops._core.operator import short_entry

BUILD_SECONDS = 3600
OUTPUTS = [".*", "build", "dist", "shared", "*.so", "*.egg-info", "__pycache__", "_build_info.json"]


def first_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(*OUTPUTS))


def files_in(folder, *patterns):
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {str(path.relative_to(folder)) for path in found if path.is_file()}


def make_sdist(source):
    script = "from setuptools import build_meta; print(build_meta.build_sdist('../dist'))"
    return source.parent / "dist" / run(sys.executable, "-c", script, cwd=source).split()[-1]


def test_the_sdist_has_every_source_and_asks_only_for_torch(source):
    wanted = files_in(
        source, "build_support/*.py", "csrc/**/*", "torch_gpuops/**/*", "setup.py", "pyproject.toml"
    )
    assert "torch_gpuops/py.typed" in wanted
    with tarfile.open(make_sdist(source)) as archive:
        packed = {name.partition("/")[2]: name for name in archive.getnames()}
        needs = archive.extractfile(packed["torch_gpuops.egg-info/requires.txt"]).read().decode()
    assert wanted <= set(packed)
    assert needs.partition("[")[0].split() == ["torch>=2.9"]  # the extras follow, in sections


class Environment:
    """A new virtual environment. It borrows the running torch, as if the user had installed it."""

    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder = folder
        self.packages = next(folder.glob("lib/python*/site-packages"))
        (self.packages / "users_torch.pth").write_text(str(Path(torch.__file__).parents[1]))

    def python(self, *arguments, cwd=None):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        python = self.folder / "bin" / "python"
        return run(python, *arguments, cwd=cwd or self.folder, env=variables, timeout=BUILD_SECONDS)

    def pip(self, *arguments, cwd=None):
        self.python("-m", "pip", *arguments, cwd=cwd)


def from_the_folder(environment, source):
    environment.pip("install", ".", cwd=source)


def from_a_wheel(environment, source):
    environment.pip("wheel", "--no-deps", "--wheel-dir", source.parent / "dist", source)
    environment.pip("install", *(source.parent / "dist").glob("*.whl"))


def from_an_sdist(environment, source):
    environment.pip("install", "--no-cache-dir", make_sdist(source))


def from_a_git_url(environment, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Add the sources"]):
        run(*git, *command)
    environment.pip("install", f"git+{source.as_uri()}")


@pytest.mark.large
@pytest.mark.parametrize("install", [from_the_folder, from_a_wheel, from_an_sdist, from_a_git_url])
def test_an_install_runs_the_first_example_and_keeps_the_users_torch(install, source, tmp_path):
    environment = Environment(tmp_path / "environment")
    install(environment, source)
    shutil.rmtree(source)

    environment.python("-c", first_example())
    report = environment.python("-m", "torch_gpuops")
    assert "self-check passed" in report
    assert ("short entry   in use" in report) == bool(short_entry)
    script = "import torch, torch_gpuops; print(torch.__file__, torch_gpuops.__file__, sep='\\n')"
    installed = environment.packages / "torch_gpuops"
    places = environment.python("-c", script).splitlines()
    assert places == [torch.__file__, str(installed / "__init__.py")]
    assert (installed / "py.typed").exists()
