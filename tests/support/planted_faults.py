"""Parts of an engine with one fault each, for the simulation to catch."""

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.kv_cache.recurrent_table import RecurrentTable
from draftline_engine.kv_cache.state_pool import StatePool
from draftline_engine.kv_cache.windowed_table import WindowedTable
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.scheduler import Scheduler
from support.fake_model import Parts


class EvictedBlocksAreStillFound(BlockPool):
    def allocate(self):
        filed = dict(self.index._filed)
        if (block := super().allocate()) in filed:
            self.index.file(block, *filed[block])
        return block


class RevivedBlocksCanBeEvicted(BlockPool):
    def share(self, block):
        was_cached = block in self._cached
        super().share(block)
        if was_cached:
            self._cached[block] = None


class CopyOnWriteMissesASlot(BlockPool):
    def copy_block(self, source, slots):
        return super().copy_block(source, slots - 1)


class AcceptedPathsAreNotMoved(BlockTable):
    def keep_path(self, root_offset, path):
        pass


class TreesKeepTheirBlocks(BlockTable):
    def commit(self, tokens, length):
        self.advance(tokens, length)


class SaltsShareBlocks(BlockTable):
    def __init__(self, pool, salt):
        super().__init__(pool, "")


class WindowsSlideTooFar(WindowedTable):
    def _first_needed(self, length):
        return super()._first_needed(length + 1)


class PathsAreNotMovedInWindows(WindowedTable):
    def keep_path(self, root_offset, path):
        BlockTable.keep_path(self, root_offset, path)


class StatesTakeInRejectedNodes(RecurrentTable):
    def keep_path(self, root_offset, path):
        BlockTable.keep_path(self, root_offset, path)


class EndedRequestsKeepTheirStates(RecurrentTable):
    def release(self):
        self.state, self._last_block = -1, None
        super().release()


class EvictedStatesAreStillFound(StatePool):
    def allocate(self):
        cached = dict(self._cached)
        if (state := super().allocate()) in cached:
            self._children.setdefault(cached[state][0], {})[cached[state][1]] = state
        return state


class NewRequestsGetStaleStates(StatePool):
    def copy_of(self, source):
        return self.allocate() if source < 0 and not self.free else super().copy_of(source)


class PreemptedRequestsKeepTheirBlocks(Scheduler):
    def _preempt(self, state, schedule):
        _hold_blocks(state.table)
        super()._preempt(state, schedule)


class PreemptedRequestsAreForgotten(Scheduler):
    def _preempt(self, state, schedule):
        super()._preempt(state, schedule)
        self.waiting.remove(state)


class EndedRequestsKeepTheirBlocks(Scheduler):
    def remove(self, state):
        _hold_blocks(state.table)
        super().remove(state)


class TooManyAreAdmitted(Scheduler):
    def __init__(self, pool, max_running, *others):
        super().__init__(pool, max_running + 1, *others)


def _hold_blocks(table):
    for block in table.blocks:
        table.pool.share(block)


def _with_tables(faulty):
    class Runner(ModelRunner):
        def new_table(self, salt):
            table = super().new_table(salt)
            if type(table) is not faulty.__base__:
                return table
            return faulty(self.pool, *filter(None, [self.pool.window, self.pool.states]), salt)

    return Parts(runner=Runner)


TABLES = [BlockTable, WindowedTable, RecurrentTable]
FAULTY_TABLES = [fault for table in TABLES for fault in table.__subclasses__() if fault not in TABLES]
FAULTS = {
    **{fault.__name__: Parts(pool=fault) for fault in BlockPool.__subclasses__()},
    **{fault.__name__: Parts(states=fault) for fault in StatePool.__subclasses__()},
    **{fault.__name__: _with_tables(fault) for fault in FAULTY_TABLES},
    **{fault.__name__: Parts(scheduler=fault) for fault in Scheduler.__subclasses__()},
}
