"""Runs Python with the emulated card installed: PYTHONPATH=test python -m musa ARGUMENTS."""

import os
import sys

from .installation import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
