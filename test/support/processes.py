"""Running Python in a new process, with the copy of the package that is under test."""

import os
import subprocess
import sys
from pathlib import Path

import torch_gpuops

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def run(*command, timeout=600, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def python_environment(**variables):
    folders = [Path(torch_gpuops.__file__).parents[1], TESTS, os.environ.get("PYTHONPATH")]
    search = os.pathsep.join(str(folder) for folder in folders if folder)
    return {**os.environ, "PYTHONPATH": search, **variables}


def run_python(*arguments, **variables):
    return run(sys.executable, *arguments, env=python_environment(**variables))
