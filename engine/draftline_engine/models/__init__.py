"""Model architectures, and the files that they are read from.

An architecture is one file with a `Shape`, listed in `checkpoint.ARCHITECTURES`.
"""
