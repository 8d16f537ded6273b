"""Seeded random traffic through the whole engine, on the fake model, with every step checked."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace

from draftline_engine import Candidates, Ending, Request, Tenant, Usage
from support.engine_errors import ENGINE_ERRORS
from support.fake_model import EOS, SHIPPED, VOCABULARY, expected_output, fake_engine
from support.running import Output, request_for

REQUESTS = 50
STEM, LONGEST_OUTPUT = 45, 30
TENANTS = Tenant("one"), Tenant("two", weight=3, max_priority=1)
MOST_STEPS = 20_000  # Several times what the slowest episode takes.


def simulate(seed, steps, parts=SHIPPED):
    """Runs episodes for at least that many steps. Returns a tally of what they held."""
    tally, seeds = Counter(), random.Random(seed)
    while tally["steps"] < steps:
        episode_seed = seeds.getrandbits(32)
        try:
            tally += Episode(episode_seed, parts).run()
        except Exception as error:
            error.add_note(f"Repeat it with Episode({episode_seed}).run()")
            raise
    return tally


@dataclass
class Ticket:
    request: Request
    whole: list  # Its prompt and all its output.
    truth: list  # The tokens that it would get alone.
    accepted: int | None = None  # Of a verification.
    text: str | None = None  # Of a stream from its start.
    is_cancelled: bool = False
    output: Output = field(default_factory=Output)


class Episode:
    """One engine with random settings, from its first request until it is idle again."""

    def __init__(self, seed, parts=SHIPPED):
        self._random = random.Random(seed)
        choose = self._random.choice
        block_size = choose([1, 3, 4, 16])
        self._slots = choose([24, 80, 130, 400])
        self._max_running, self._switch = choose([1, 3, 8, 8]), choose([None, None, None, 18])
        self._arrival_rate, self._cancel_rate = choose([0.1, 0.4, 1]), choose([0, 0.05, 0.3])
        self._engine = fake_engine(
            blocks=-(-self._slots // block_size),
            block_size=block_size,
            max_running=self._max_running,
            prefill_budget=choose([1, 7, 64]),
            speculation=choose(["off", "auto", "auto", "ladder", "fixed:1", "fixed:16"]),
            draft_blocks=-(-choose([30, 400]) // block_size),
            rope_switch=self._switch,
            is_asynchronous=choose([False, True]),
            **choose([{}, {}, {"window": 2}, {"window": 9}, *({"states": n} for n in (1, 5, 20))]),
            parts=parts,
        )
        self._spares_the_oldest = parts.queue_policy is SHIPPED.queue_policy and not self._switch
        self._stems = [self._tokens(STEM) for _ in range(3)]
        self._tickets = []
        self._tally = Counter()

    def run(self):
        while len(self._tickets) < REQUESTS or self._engine.has_work:
            if len(self._tickets) < REQUESTS and (
                not self._engine.has_work or self._random.random() < self._arrival_rate
            ):
                self._arrive()
            if self._random.random() < self._cancel_rate:
                victim = self._random.randrange(len(self._tickets))
                self._tickets[victim].is_cancelled = True
                self._engine.cancel(victim)
            self._step()
            assert self._tally["steps"] < MOST_STEPS, "the engine makes no progress"

        stats, total = self._engine.stats(), Usage()
        for ticket in self._tickets:
            total = total.plus(ticket.output.usage)
        assert stats.usage == total
        return self._tally + Counter(
            requests=REQUESTS,
            preemptions=stats.preemptions,
            copies=stats.copies_on_write,
            cached_tokens=total.cached_prompt_tokens,
            accepted_tokens=total.accepted_tokens,
            tokens_from_saved_states=total.cached_prompt_tokens if stats.states.max_active else 0,
        )

    def _tokens(self, count):
        return [self._random.randrange(1, VOCABULARY) for _ in range(count)]

    def _arrive(self):
        choose, between = self._random.choice, self._random.randint
        prompt = (choose(self._stems)[: between(1, STEM)] + self._tokens(between(0, 3)))[: self._slots - 4]
        limit, seed = between(1, min(LONGEST_OUTPUT, self._slots - len(prompt))), between(0, 1)
        stop = choose([[], [], ["".join(map(str, self._tokens(2)))]])
        truth, text = _stopped(expected_output(prompt, seed, limit, self._switch), stop)
        resumed = choose([0, 0, between(0, len(truth))])
        request = request_for(prompt, limit, choose("ab"), seed=seed, stop=stop)
        request = replace(
            request,
            generated_tokens=truth[:resumed],
            max_lookahead_k=choose([None, None, 0, 2]),
            priority=between(-1, 2),
            tenant=choose(TENANTS),
        )

        request_id, kind = len(self._tickets), self._random.random()
        ticket = Ticket(request, prompt + truth, truth[resumed:])
        self._tickets.append(ticket)
        if kind < 0.1:
            self._engine.propose(request_id, request, between(0, 5))
            ticket.truth = []
        elif kind < 0.3:
            candidates = self._candidates(ticket.truth)
            self._engine.add(request_id, request, candidates)
            ticket.accepted = _accepted_length(candidates, ticket.truth)
            del ticket.truth[ticket.accepted + 1 :]
        else:
            self._engine.add(request_id, request)
            ticket.text = None if resumed else text

    def _candidates(self, truth):
        """A tree that holds a start of the true output among its branches."""
        tokens, parents, tip, depth = [], [], -1, 0
        for _ in range(self._random.randrange(20)):
            if depth < len(truth) and self._random.random() < 0.4:
                tokens.append(truth[depth])
                parents.append(tip)
                tip, depth = len(tokens) - 1, depth + 1
            else:
                parents.append(self._random.randrange(-1, len(tokens)))
                tokens.append(self._random.randrange(VOCABULARY))
        return Candidates(tokens, parents)

    def _step(self):
        engine, drafter = self._engine, self._engine.speculator.drafters[-1]
        oldest = engine._scheduler.running[:1]
        for update in engine.step():
            ticket = self._tickets[update.request_id]
            ticket.output.take(update)
            self._check_output(ticket)
        self._tally["steps"] += 1
        assert ENGINE_ERRORS.take() == []

        stats, running = engine.stats(), engine._scheduler.running
        assert stats.running + stats.waiting == sum(not t.output.ending for t in self._tickets), "one is lost"
        assert len(running) <= self._max_running
        if self._spares_the_oldest:
            assert all(state.ending or state in running for state in oldest), "the oldest was preempted"
        _check_blocks(engine.target.pool, [state.table for state in running])
        _check_blocks(drafter.model.pool, [t for state, t in drafter._tables.items() if not state.ending])

    def _check_output(self, ticket):
        output, request = ticket.output, ticket.request
        assert output.ids == ticket.truth[: len(output.ids)], "a token is wrong"
        if not output.ending:
            return
        if cached := request.prompt_tokens[: output.usage.cached_prompt_tokens]:
            peers = (
                t for t in self._tickets if t is not ticket and t.request.cache_salt == request.cache_salt
            )
            assert any(peer.whole[: len(cached)] == cached for peer in peers), "a prefix is another salt's"
        if output.ending is Ending.CANCELLED:
            assert ticket.is_cancelled
            self._tally["cancels"] += 1
            return
        assert output.ids == ticket.truth, "the output is cut short"
        assert ticket.text in (None, output.text)
        assert ticket.accepted in (None, sum(token.accepted for token in output.tokens))


def _stopped(tokens, stops):
    """The tokens and the text that are sent. Each token is one digit."""
    text = "".join(str(token) for token in tokens if token != EOS)
    for stop in stops:
        if (start := text.find(stop)) >= 0:
            return tokens[: start + len(stop)], text[:start]
    return tokens, text


def _accepted_length(candidates, truth):
    spelled = {(), *(tuple(candidates.tokens[i] for i in path) for path in candidates.paths())}
    return max(length for length in range(len(truth) + 1) if tuple(truth[:length]) in spelled)


def _check_blocks(pool, tables):
    _check_pool(pool, tables, [table.blocks for table in tables])
    if pool.states:
        _check_states(pool.states, [table for table in tables if table.state >= 0])
    if pool.window:
        _check_pool(pool.window.pool, tables, [t.window_blocks[t.first_held :] for t in tables])
        for table in tables:
            behind = table.num_computed_tokens - (table.first_held + 1) * pool.block_size
            assert behind < pool.window.size - 1, "a block behind the window was kept"


def _check_pool(pool, tables, held_by_each):
    filed = pool.index._filed.keys() | pool.index._unsorted.keys()
    held = Counter(block for blocks in held_by_each for block in blocks)
    assert sorted([*pool._free, *pool._cached, *held]) == list(range(pool.size)), "a block is lost or doubled"
    assert all(pool.references(block) == count for block, count in held.items())
    assert pool.shared == sum(count > 1 for count in held.values())
    assert pool._cached.keys() <= filed <= pool._cached.keys() | held.keys()
    for table, blocks in zip(tables, held_by_each, strict=True):
        assert len(table.blocks) == pool.blocks_for(table.num_computed_tokens), "a tree's blocks were kept"
        unfinished = blocks[-1:] if table.num_computed_tokens % pool.block_size else []
        assert all(held[block] == 1 for block in unfinished), "a shared block would be written"


def _check_states(pool, tables):
    held = [table.state for table in tables]
    assert sorted([*pool._free, *pool._cached, *held]) == list(range(pool.size)), "a state is lost or doubled"
    assert len(held) <= pool.max_active
    assert sorted(pool.free_entries) == list(range(pool.size, pool.entries)), "a tree's log entries were kept"
