"""Finds a model's files, in a folder or on the Hugging Face hub. Code and pickles are never fetched."""

import re
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import model_info, snapshot_download
from huggingface_hub.errors import GatedRepoError

from draftline_engine.errors import LoadError, first_line

DESCRIPTION = ["*config.json", "tokenizer*", "*tokens*.json", "chat_template.*", "vocab.json", "merges.txt"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?")

ANSWER_SECONDS = 10
ABANDONED_SECONDS = 600  # A younger part of a file may be another replica's, on a shared volume.


class ModelFiles:
    """Making one fetches all but the weights, which later come from the same commit."""

    def __init__(self, name: str) -> None:
        self._repository = ""
        self._hub_fault: Exception | None = None  # Once it has one, only the cache is read.
        with suppress(OSError, RuntimeError):  # A name that is too long, or an unknown user's home.
            self.folder = Path(name).expanduser()
            if name and self.folder.is_dir():
                return
        if not (match := HUB_NAME.fullmatch(name)):
            raise LoadError(
                f"there is no folder {name!r}: give a model's folder, or its hub name as owner/model"
            )
        self._repository = match[1]
        self.folder = self._download(match[2], DESCRIPTION)

    def fetch_weights(self) -> Path:
        if self._repository:
            _remove_abandoned_parts(self.folder.parents[1] / "blobs")
            self._download(self.folder.name, WEIGHTS)
        return self.folder

    def _download(self, revision: str | None, patterns: list[str]) -> Path:
        repository = self._repository
        self._hub_fault = self._hub_fault or _fault_of_the_hub(repository, revision)
        try:
            folder = snapshot_download(
                repository,
                revision=revision,
                local_files_only=self._hub_fault is not None,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
            )
        except Exception as error:
            raise _not_downloaded(repository, self._hub_fault or error) from error
        return Path(folder)


def _fault_of_the_hub(repository: str, revision: str | None) -> Exception | None:
    """`snapshot_download` would wait without end for a hub whose packets are dropped."""
    try:
        model_info(repository, revision=revision, timeout=ANSWER_SECONDS)
    except Exception as error:
        return error
    return None


def _not_downloaded(repository: str, cause: Exception) -> LoadError:
    if isinstance(cause, GatedRepoError):
        return LoadError(f"{repository} is gated: accept its licence on huggingface.co, and set HF_TOKEN")
    return LoadError(
        f"{repository} is not a folder, is not all cached, and did not download ({first_line(cause)}): "
        "check the spelling, the network and the disk's room, and for a private model set HF_TOKEN"
    )


def _remove_abandoned_parts(blobs: Path) -> None:
    """A download that was killed leaves them, and none is ever resumed."""
    for part in blobs.glob("*.incomplete"):
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > ABANDONED_SECONDS:
                part.unlink()
