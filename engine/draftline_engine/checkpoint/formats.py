"""The file formats that we read."""

import os

from draftline_engine.checkpoint.adapter import PeftAdapter
from draftline_engine.checkpoint.base import Checkpoint
from draftline_engine.checkpoint.hf_folder import HuggingFaceFolder
from draftline_engine.checkpoint.hub import ADAPTER_CONFIG, ModelFiles


def open_checkpoint(name: str) -> Checkpoint:
    """Takes a value of `--model`."""
    if name.lower().endswith(".gguf") and not os.path.isdir(name):  # noqa: PTH112  # It never raises.
        # Only now, so that `gpu-check` runs on machines without the gguf package.
        from draftline_engine.checkpoint.gguf_file.checkpoint import GgufCheckpoint

        return GgufCheckpoint(name)
    files = ModelFiles(name)
    return (PeftAdapter if (files.folder / ADAPTER_CONFIG).exists() else HuggingFaceFolder)(name, files)
