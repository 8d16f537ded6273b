"""The tuned path for machines without a GPU: a C++ core that replays a recorded forward pass."""
