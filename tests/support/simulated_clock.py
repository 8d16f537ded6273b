"""The whole engine on a simulated clock, with models that only take time and pick tokens."""

import math
import random
from dataclasses import dataclass, field

import numpy as np

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.speculation.drafters.draft_model import DraftModel
from draftline_engine.speculation.drafters.suffixes import SuffixDrafter
from draftline_engine.speculation.speculator import Speculator
from draftline_kernels import Ranking
from support.fake_model import Tensorless, engine_around, fake_runner
from support.running import request_for, run_together

VOCABULARY = 50_000

# The seconds of the target's pass, and of the draft model's, by rows.
MACHINES = {
    "wide cpu": (lambda rows: max(0.085 + rows / 800, rows / 160), lambda rows: 0.004 + rows / 4000),
    "narrow cpu": (lambda rows: 0.03 + 0.09 * math.ceil(rows / 6), lambda rows: 0.005 + rows / 1200),
    "gpu": (lambda rows: max(0.007 + rows / 2e5, rows / 35_000), lambda rows: 0.0012 + rows / 3e5),
    "costly drafter": (lambda rows: 0.01 + rows / 2000,) * 2,
}


def truth(seed, position):
    return 1 + hash((seed, position)) % (VOCABULARY - 1)


@dataclass
class World:
    """A drafter's confidence varies from token to token. `skill` is how much of it is deserved."""

    machine: str
    skill: float = 1.0
    seconds: float = 0.0
    cold_start: float = 1.0  # How much longer the first pass of each model takes.
    host_seconds: float = 0.0  # Between two readings of the clock.
    rows: list = field(default_factory=list)  # Of each pass of any model.
    noise: random.Random = field(default_factory=lambda: random.Random(0))

    def engine(self, speculation, blocks=4096, max_running=256):
        target, drafter = (
            fake_runner(TimedBackend(self, cost), BlockPool(blocks, 16), VOCABULARY, 8192)
            for cost in MACHINES[self.machine]
        )
        drafters = [] if speculation == "off" else [SuffixDrafter(), DraftModel(drafter, 2048)]
        return engine_around(
            target,
            Speculator(drafters, speculation, self._read_clock, self.machine == "gpu"),
            max_running,
            256,
        )

    def _read_clock(self):
        self.seconds += self.host_seconds
        return self.seconds

    def rate(self, engine, streams, waves, length=64, prompt=20):
        """Tokens a second, prompts' time included."""
        start = self.seconds
        for _ in range(waves):
            seeds = [self.noise.getrandbits(40) for _ in range(streams)]
            prompts = [[truth(seed, position) for position in range(prompt)] for seed in seeds]
            requests = [
                request_for(prompt, length, seed=seed) for prompt, seed in zip(prompts, seeds, strict=True)
            ]
            for seed, output in zip(seeds, run_together(engine, requests), strict=True):
                assert output.ids == [truth(seed, prompt + index) for index in range(length)]
        return streams * waves * length / (self.seconds - start)


class TimedBackend(Tensorless):
    def __init__(self, world, cost):
        self._world, self._cost, self._cold = world, cost, world.cold_start
        self.is_asynchronous = world.machine == "gpu"

    def cache(self, layout, blocks, block_size):
        return self

    def copy_slots(self, sources, destinations):
        pass

    def compile(self, forward, cache):
        def run(step):
            world = self._world
            world.rows.append(len(step.token_ids))
            stall = 3 if world.noise.random() < 0.01 else 1
            stall, self._cold = stall * self._cold, 1
            world.seconds += self._cost(len(step.token_ids)) * world.noise.gauss(1, 0.04) * stall
            tokens = step.token_ids if step.device_tokens is None else step.device_tokens
            return tokens[step.output_rows, None].astype(np.int64)

        return run

    def sample(self, logits, draws, top_n):
        rows = [
            self._rank(previous, draw, top_n)
            for (previous,), draw in zip(logits.tolist(), draws, strict=True)
        ]
        return Ranking([tokens for tokens, _ in rows], [confidences for _, confidences in rows])

    def _rank(self, previous, draw, top_n):
        right = truth(draw.seed, draw.position)
        if top_n == 1:
            return [right], [1.0]
        chance = random.Random(hash((previous, draw.seed, draw.position)))
        first = chance.choice([0.98, 0.95, 0.9, 0.7, 0.5, 0.3])
        confidences = [first, (1 - first) * 0.4, (1 - first) * 0.15]
        tokens = [chance.randrange(1, VOCABULARY) for _ in confidences]
        if chance.random() < self._world.skill:
            tokens.append(0)
            tokens[chance.choices(range(4), [*confidences, 1 - sum(confidences)])[0]] = right
        return tokens[:top_n], confidences
