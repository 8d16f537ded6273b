"""An engine without tensors, whose output depends on every cache slot that it reads."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from draftline_engine import Engine
from draftline_engine.kv_cache.block_pool import BlockPool, SlidingWindow
from draftline_engine.kv_cache.state_pool import Landmarks, StatePool
from draftline_engine.request import GenerationDefaults
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.fair_share import FairShare
from draftline_engine.scheduling.scheduler import Scheduler
from draftline_engine.speculation.drafters.draft_model import DraftModel
from draftline_engine.speculation.drafters.prediction import PredictionDrafter
from draftline_engine.speculation.drafters.recycled import RecycledLogits
from draftline_engine.speculation.drafters.suffixes import SuffixDrafter
from draftline_engine.speculation.speculator import Speculator
from draftline_engine.startup.cache_sizing import CacheSizing
from draftline_engine.text.detokenizer import Detokenizer
from draftline_kernels import Backend, Ranking

VOCABULARY = 6
EOS = 0
CONTEXT = 120


def key_of(earlier_keys, token, position):
    return hash((*earlier_keys, token, position))


def token_after(key, seed, position):
    # The end of the sequence is rare.
    number = hash((key, seed, position))
    return EOS if number % 41 == 0 else 1 + number % (VOCABULARY - 1)


def expected_output(prompt, seed, limit, rope_switch=None):
    """The model's answer, with no engine and no cache."""
    tokens, keys, position_offset = list(prompt), [], 0
    while len(tokens) < min(len(prompt) + limit, CONTEXT) and EOS not in tokens[len(prompt) :]:
        if rope_switch and len(tokens) > rope_switch and not position_offset:
            keys, position_offset = [], rope_switch
        for offset in range(len(keys), len(tokens)):
            keys.append(key_of(keys, tokens[offset], position_offset + offset))
        tokens.append(token_after(keys[-1], seed, len(tokens)))
    return tokens[len(prompt) :]


class FakeCache:
    def __init__(self, window, blocks, block_size):
        self.window = window
        self.block_size = block_size
        self.slots = [0] * (blocks * block_size)

    def copy_slots(self, sources, destinations):
        for destination, key in zip(destinations, [self.slots[source] for source in sources], strict=True):
            self.slots[destination] = key

    def run(self, step):
        self.seen = []  # For each row, the keys that it attends to.
        for row, (*earlier, own) in self._attended(step):
            seen = [self.slots[slot] for slot in earlier]
            self.slots[own] = key_of(seen, int(step.token_ids[row]), int(step.positions[row]))
            self.seen.append([*seen, self.slots[own]])
        return np.array([self.seen[row][-1] for row in step.output_rows], np.int64)[:, None]

    def mirror(self, step, seen):
        """As a layer with a window: it stores the full layer's keys, and must find the last of them again."""
        for row, slots in self._attended(step):
            self.slots[slots[-1]] = seen[row][-1]
            found = [self.slots[slot] for slot in slots[-self.window :]]
            assert found == seen[row][-self.window :], "a window holds a wrong key"

    def _attended(self, step):
        for request, table in enumerate(step.block_tables.tolist()):
            offsets = range(step.lengths[request])
            slots = [table[o // self.block_size] * self.block_size + o % self.block_size for o in offsets]
            for row in range(step.row_starts[request], step.row_starts[request + 1]):
                prefix_len, mask = int(step.visible[row]), int(step.masks[row])
                nodes = [slots[prefix_len + i] for i in range(mask.bit_length()) if mask >> i & 1]
                assert (slots[:prefix_len] + nodes)[-1] == step.slots[row]
                yield row, slots[:prefix_len] + nodes


class FakeStates:
    """As a recurrent layer. Its state is the keys that it has taken in, which a row must see too."""

    def __init__(self, states, entries):
        self.states, self.entries = [None] * states, [None] * entries

    def update(self, updates):
        for source, destination, entry in zip(updates[::3], updates[1::3], updates[2::3], strict=True):
            taken = [] if source < 0 else self.states[source]
            self.states[destination] = taken + [self.entries[entry]] * (entry >= 0)

    def mirror(self, step, seen):
        for request, own in enumerate(step.states.tolist()):
            for row in range(step.row_starts[request], step.row_starts[request + 1]):
                mask = int(step.masks[row])
                path = [entry for node, entry in enumerate(step.node_entries[request]) if mask >> node & 1]
                taken = self.states[own] + [self.entries[entry] for entry in path[:-1]]
                assert taken == seen[row][:-1], "a recurrent state is stale"
                if path:
                    self.entries[path[-1]] = seen[row][-1]
                    continue
                for state in {own, int(step.saved_states[row])} - {-1}:
                    self.states[state] = seen[row]


class Tensorless(Backend):
    cache_value_bytes = stack = constant = None


class FakeBackend(Tensorless):
    """Its "logits" are a row's key. Asked for several tokens, it errs as a drafter does."""

    def __init__(self, tick=lambda: None, is_asynchronous=False):
        self.is_asynchronous = is_asynchronous
        self._tick = tick

    def cache(self, layout, blocks, block_size):
        return FakeCache(layout, blocks, block_size)

    def state_cache(self, layout, states, entries):
        return FakeStates(states, entries)

    def compile(self, forward, cache, window_cache=None, states=None):
        def run(step):
            self._tick()
            if step.device_tokens is not None:
                step = replace(step, token_ids=step.device_tokens)
            logits = cache.run(step)
            if window_cache:
                window_cache.mirror(step.windowed, cache.seen)
            if states:
                states.mirror(step, cache.seen)
            return logits

        return run

    def sample(self, logits, draws, top_n):
        rows = []
        for (key,), draw in zip(logits.tolist(), draws, strict=True):
            right = token_after(key, draw.seed, draw.position)
            tokens = [token for token in range(VOCABULARY) if token != right]
            tokens.insert((0, 0, 0, 1, 1, 2, 4)[key % 7] if top_n > 1 else 0, right)
            rows.append(tokens[:top_n])
        return Ranking(rows, [[0.5, 0.3, 0.1][:top_n]] * len(rows))

    def top_logits(self, logits, top_n):
        return lambda: (logits % VOCABULARY, np.zeros(logits.shape, np.float32))


class Parts(NamedTuple):
    """The classes that an engine is built from. A test may swap one for a subclass."""

    pool: type = BlockPool
    states: type = StatePool
    runner: type = ModelRunner
    scheduler: type = Scheduler
    queue_policy: type = FairShare


SHIPPED = Parts()


def fake_runner(backend, pool, vocabulary=VOCABULARY, context=CONTEXT, parts=SHIPPED):
    windows = [0, pool.window.size] if pool.window else [0]  # A fake cache's whole layout.
    return parts.runner(
        SimpleNamespace(cache_layouts=windows, state_layout=pool.states, context_length=context),
        backend,
        vocabulary,
        pool,
    )


def engine_around(target, speculator, max_running, prefill_budget, parts=SHIPPED):
    return Engine(
        target,
        SimpleNamespace(
            detokenizer=lambda **_: Detokenizer(lambda token, first: b"%d" % token),
            reasoning=None,
            starts_turn=lambda prompt: True,
            silent_tokens_in=lambda texts: {},
        ),
        GenerationDefaults(eos_token_ids=frozenset([EOS])),
        parts.scheduler(target.pool, max_running, prefill_budget, parts.queue_policy()),
        speculator,
    )


def fake_engine(
    blocks=64,
    block_size=4,
    max_running=8,
    prefill_budget=16,
    speculation="ladder",
    draft_blocks=None,
    rope_switch=None,
    window=0,
    states=0,
    is_asynchronous=False,
    parts=SHIPPED,
):
    """On its clock the target is slow and drafts are nearly free, so `auto` grows large trees."""
    now = SimpleNamespace(seconds=0.0)

    def model(blocks, seconds):
        def tick():
            now.seconds += seconds

        # Room for only two windows, so that it is often full.
        most = CacheSizing(block_size, prefill_budget).blocks_for_one(window)
        sliding = (
            SlidingWindow(window, parts.pool(min(blocks, 2 * most), block_size), most) if window else None
        )
        recurrent = (
            parts.states(states, 5 * block_size, Landmarks(frozenset([1]), frozenset([2])))
            if states
            else None
        )
        pool = parts.pool(blocks, block_size, rope_switch, sliding, recurrent)
        return fake_runner(FakeBackend(tick, is_asynchronous), pool, parts=parts)

    drafters = [
        PredictionDrafter(),
        SuffixDrafter(),
        RecycledLogits(FakeBackend(is_asynchronous=is_asynchronous)),
        DraftModel(model(draft_blocks or blocks, 0.002), prefill_budget),
    ]
    speculator = Speculator(drafters, speculation, lambda: now.seconds, is_asynchronous)
    return engine_around(model(blocks, 0.1), speculator, max_running, prefill_budget, parts)
