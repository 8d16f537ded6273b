"""Floods that never let up, on the fake model, and queue policies that let somebody starve under them."""

import random
from dataclasses import replace
from itertools import count

from draftline_engine import Tenant
from draftline_engine.scheduling.fair_share import HEAD_START, FairShare
from support.fake_model import SHIPPED, fake_engine
from support.running import request_for

MOST_STEPS = 600  # Beyond the flooder's head start. Over twice what any victim has needed.
BUDGET = 16


class ShortestFirst(FairShare):
    def order(self, states):
        return sorted(super().order(states), key=lambda state: state.num_uncomputed_tokens)


class HighestPriorityFirst(FairShare):
    def order(self, states):
        return sorted(super().order(states), key=lambda state: -state.request.priority)


class HeaviestTenantFirst(FairShare):
    def order(self, states):
        return sorted(super().order(states), key=lambda state: -state.request.tenant.weight)


UNFAIR_POLICIES = ShortestFirst, HighestPriorityFirst, HeaviestTenantFirst


def assert_nobody_starves(seed, parts=SHIPPED):
    """One tenant always has short, urgent requests waiting. It and another each have a long, patient one."""
    generator, ids = random.Random(seed), count()
    engine = fake_engine(blocks=60, max_running=4, speculation="off", prefill_budget=BUDGET, parts=parts)
    flooder = Tenant(
        "flooder", weight=generator.choice([2, 5]), max_priority=generator.choice([0, 1]) if seed else 0
    )

    def add(request_id, length, tenant, priority):
        request = request_for([generator.randrange(1, 6) for _ in range(length)], 2, salt=str(request_id))
        engine.add(request_id, replace(request, tenant=tenant, priority=priority))

    victims = {"own": flooder, "other": Tenant("other")}
    head_start = HEAD_START * flooder.max_priority * flooder.weight // BUDGET
    for step in range(head_start + MOST_STEPS):
        while engine.stats().waiting < 8:
            add(next(ids), generator.randint(8, 16), flooder, 1)
        for name, tenant in victims.items() if step == 5 else ():
            add(name, 100, tenant, -1)
        for update in engine.step():
            if update.ending:
                victims.pop(update.request_id, None)
        if not victims:
            return step
    raise AssertionError(f"the request {min(victims)!r} starves")
