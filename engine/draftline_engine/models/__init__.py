"""Model architectures, and the files that they are read from.

An architecture is a class that is built from a config and `Weights`, listed in `shape.ARCHITECTURES`.
"""
