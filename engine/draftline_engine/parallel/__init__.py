"""Tensor parallelism. The first rank schedules, drafts and samples, and every rank runs each step."""
