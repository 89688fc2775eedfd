"""The parts of setup.py. None of this is installed."""
