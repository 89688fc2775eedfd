"""Runs Python with the emulated card installed: python test/musa ARGUMENTS."""

import importlib.util
import os
import sys
from pathlib import Path


def main():
    tests = Path(__file__).resolve().parents[1]
    sys.path[0] = str(tests)
    sys.path.append(str(tests.parent))  # for a package that is built in place but not installed
    from musa.installation import environment

    variables = os.environ if importlib.util.find_spec("torch_musa") else environment()
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)


main()
