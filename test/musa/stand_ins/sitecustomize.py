"""Makes the torch_gpuops beside this file win, even over one in the working directory."""

import os
import sys
from importlib.machinery import PathFinder


class _PackageFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        here = [os.path.dirname(__file__)]
        return PathFinder.find_spec(name, here) if name == "torch_gpuops" else None


sys.meta_path.insert(0, _PackageFinder)
