"""Finds a model's files, in a folder or on the Hugging Face hub. Code and pickles are never fetched."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError

from draftline_engine.errors import LoadError, first_line

DESCRIPTION = ["*config.json", "tokenizer*", "*tokens*.json", "chat_template.*", "vocab.json", "merges.txt"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch(name: str, patterns: list[str]) -> Path:
    """The folder that holds a model's files. Downloads those that match, showing progress."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if not HUB_NAME.fullmatch(name):
        raise LoadError(f"there is no folder {name!r}: give a model's folder, or its hub name as owner/model")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except GatedRepoError as error:
        raise LoadError(f"{name} is gated: accept its licence on huggingface.co, and set HF_TOKEN") from error
    except Exception as error:
        raise LoadError(
            f"{name} is not a folder, and did not download from the hub ({first_line(error)}): "
            "check the spelling and the network, and for a private model set HF_TOKEN"
        ) from error
