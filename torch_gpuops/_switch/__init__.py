"""accelerate and restore, and the classes of other libraries' modules that they switch to.

Pickles embed the paths of `pyg` and `transformers`, and the names in them.
"""
