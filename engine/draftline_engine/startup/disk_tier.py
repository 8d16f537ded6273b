"""Opens the disk tier, and ties its blocks to all that decides their bits."""

import hashlib
import logging
import shutil
from collections.abc import Sequence

import numpy as np

from draftline_engine.disk_cache.block_copier import BlockCopier
from draftline_engine.disk_cache.block_files import BlockFiles
from draftline_engine.disk_cache.folder import Folder
from draftline_engine.errors import first_line
from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.startup.memory import ModelSet
from draftline_engine.tree import Tree

VOLUME_SHARE = 0.1  # The default size.
PROBE_TOKENS = 16
MAX_PREFAULT_BYTES = 2 * 2**30

logger = logging.getLogger(__name__)


def open_block_files(
    models: ModelSet, digests: Sequence[object], runner: ModelRunner, copier: BlockCopier
) -> tuple[BlockFiles, BlockFiles | None] | None:
    """The files of blocks, and of any recurrent states. A folder that cannot serve costs only a warning.

    `digests` are those of each rank's weights.
    """
    path, capacity = models.settings.cache_path, models.settings.cache_dir_size
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        capacity = int(VOLUME_SHARE * shutil.disk_usage(path).total) if capacity is None else capacity
    except OSError as error:
        logger.warning("the prefix cache is not kept in %s: %s", path, first_line(error))
        return None
    folder = Folder(path / "blocks", capacity)
    folder.make_room()  # The size may have been lowered, even to 0.
    if not capacity:
        return None
    probe, block_bytes = _probe(runner, copier)
    state_bytes = len(copier.read_state(0)) if runner.states else 0
    if capacity < (least := 2 * (block_bytes + state_bytes)):
        logger.warning("the prefix cache is not kept: --cache-dir-size must be at least %d", least)
        return None
    if runner.backend.uses_host_memory:
        _prefault(runner, copier, min(folder.stored_bytes, MAX_PREFAULT_BYTES) // block_bytes, block_bytes)
    config, arithmetic = models.target.shape.config.to_json_string(), runner.backend.description
    identity = digests, config, arithmetic, runner.pool.block_size, list(models.tapped_layers), probe
    files = BlockFiles(folder, repr(identity).encode(), block_bytes)
    return files, files.for_states(state_bytes) if state_bytes else None


def _probe(runner: ModelRunner, copier: BlockCopier) -> tuple[str, int]:
    """A digest of one short pass's logits, and the bytes of a block.

    So a release or a library that rounds otherwise gets blocks of its own, and one that does not shares them.
    """
    count = min(PROBE_TOKENS, runner.pool.block_size, runner.context_length)
    *tokens, last = (place * runner.vocabulary_size // count for place in range(count))
    table = runner.new_table("")
    table.reserve(count)
    logits = runner.forward([Span(table, tokens, Tree(last))])
    digest = hashlib.sha256(logits.cpu().numpy().tobytes()).hexdigest()
    block_bytes = len(copier.read(table.blocks_at(0)))
    table.release()
    return digest, block_bytes


def _prefault(runner: ModelRunner, copier: BlockCopier, blocks: int, block_bytes: int) -> None:
    """Touch the blocks that a pool hands out first, before the server is ready.

    In a virtual machine, faulting in a block's pages can take ten times as long as reading its file.
    """
    pools, zeros = runner.pool.with_window_pool, np.zeros(block_bytes, np.uint8)
    for block in range(min(blocks, *(pool.size for pool in pools))):
        copier.write([block] * len(pools), zeros)
