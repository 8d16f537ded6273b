"""One file for each block. A fault in it, or in its folder, costs a recompute.

A file is a header, a SHA-256 of its name and the block's bytes, and those bytes. Its name is a hash of the
engine's identity and the block's own hash, which covers the tenant, the salt and every token up to its end.
A recurrent state at a block's end has a file of the same form, under another identity.
"""

import hashlib
import logging
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from draftline_engine.disk_cache.folder import SUFFIX, Folder

# Raise it when a backend lays its blocks out anew, or changes its arithmetic only for contexts that are
# longer than the probe in `startup/disk_tier.py`.
FORMAT_VERSION = 1
HEADER = b"draftline kv %d\n" % FORMAT_VERSION
PREAMBLE_BYTES = len(HEADER) + hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


class BlockFiles:
    """`read` and `exists` are for any thread, and `write` and `touch` for one. All wait for the disk."""

    def __init__(self, folder: Folder, identity: bytes, block_bytes: int) -> None:
        self.folder = folder
        self.block_bytes = block_bytes
        self._identity = HEADER + identity

    def for_states(self, state_bytes: int) -> "BlockFiles":
        return BlockFiles(self.folder, self._identity + b"recurrent state", state_bytes)

    def __contains__(self, block_hash: bytes) -> bool:
        """By what was last seen of the folder, so it never waits."""
        return self._name(block_hash) in self.folder

    def exists(self, block_hash: bytes) -> bool:
        return self.folder.exists(self._name(block_hash))

    def read(self, block_hash: bytes) -> NDArray[np.uint8] | None:
        name = self._name(block_hash)
        if (content := self.folder.read(name, PREAMBLE_BYTES + self.block_bytes)) is None:
            return None
        preamble, data = np.split(content, [PREAMBLE_BYTES])
        if len(data) == self.block_bytes and preamble.tobytes() == _preamble(name, data):
            return data
        logger.warning("%s is ignored: its size, version or checksum is wrong", self.folder.path / name)
        self.folder.delete(name)
        return None

    def write(self, block_hash: bytes, data: NDArray[np.uint8], used_at: int) -> None:
        name = self._name(block_hash)
        self.folder.write(name, [_preamble(name, data), data.data], used_at)

    def touch(self, used_at: Mapping[bytes, int]) -> None:
        for block_hash, moment in used_at.items():
            self.folder.touch(self._name(block_hash), moment)

    def _name(self, block_hash: bytes) -> str:
        return hashlib.sha256(self._identity + block_hash).hexdigest() + SUFFIX


def _preamble(name: str, data: NDArray[np.uint8]) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(data.data)
    return HEADER + checksum.digest()
