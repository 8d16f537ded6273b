"""The engine's loop: add requests, and step until they end."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from draftline_engine.cancellation import Cancellation
from draftline_engine.chat.tokenizer import Tokenizer
from draftline_engine.constraints.call_reader import read_calls
from draftline_engine.constraints.compiler import Compiler
from draftline_engine.limits import Limits
from draftline_engine.normalization import normalized_candidates, normalized_request
from draftline_engine.request import GenerationDefaults, Request
from draftline_engine.runner.forward_batch import Span, work_of
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.runner.picks import Picks
from draftline_engine.runner.sampler import Sampler
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.isolation import contained, run_isolated
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.scheduling.scheduler import Schedule, Scheduler
from draftline_engine.scheduling.scoring_state import ScoringState
from draftline_engine.scheduling.stop_checker import StopChecker
from draftline_engine.speculation.speculator import Speculator
from draftline_engine.speculation.table_maker import TableMaker
from draftline_engine.stats import DiskStats, StateStats, Stats
from draftline_engine.tree import Candidates, Tree
from draftline_engine.update import Ending, Token, Update, Usage
from draftline_kernels import Draw

if TYPE_CHECKING:
    from torch import Tensor

    from draftline_engine.disk_cache.tier import DiskTier

# While a stream is running, a step with other work may take as long as this many decodes.
SMOOTH_STEP = 8
MAX_STEP_NODES = 1024  # Drafted nodes. Each needs a row of logits, so this bounds a step's memory.


class EngineCore:
    """Takes requests that have passed its `limits`. It is for one thread, unless a method says so."""

    def __init__(
        self,
        target: ModelRunner,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        scheduler: Scheduler,
        speculator: Speculator,
        table_maker: TableMaker | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self.target = target
        self.speculator = speculator
        self.tokenizer = tokenizer
        self.limits = Limits(
            target.context_length, target.vocabulary_size, target.pool.size * target.pool.block_size
        )
        self.compiler = Compiler(tokenizer, target.vocabulary_size, defaults.eos_token_ids)
        self._defaults = defaults
        self._scheduler = scheduler
        self._table_maker = table_maker
        self._disk = disk
        self._acceptance = speculator.acceptance
        self._states: dict[Hashable, RequestState] = {}
        self._updates: list[Update] = []
        self._usages = [Usage()]  # They are summed once a step.
        self._preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self._states or self._updates)

    @property
    def has_idle_work(self) -> bool:
        """Whether there is no request, and the draft table is unfinished."""
        return not self.has_work and self._draft_table_progress < 1

    def idle_step(self) -> None:
        """One forward pass for the draft table, if there is idle work. A request may be added at any time."""
        if self._table_maker and self.has_idle_work:
            self._table_maker.step()

    @property
    def has_unwritten_blocks(self) -> bool:
        """Whether some blocks have yet to reach `cache_dir`. Steps and `write_blocks` move them on."""
        return bool(self._disk and self._disk.stats.unwritten_blocks)

    def write_blocks(self) -> None:
        """Go on with the unwritten blocks, for a few milliseconds."""
        if self._disk:
            self._disk.write(may_wait=True)

    def needs_compile(self, request: Request) -> bool:
        """Whether `prepare` would compile a grammar now, since one is not cached. Cheap, for any thread."""
        return self.compiler.needs_compile(request)

    def prepare(self, request: Request, cancellation: Cancellation | None = None) -> RequestState:
        """The slow part of `add`, for any thread: compile the constraint, and replay the output so far.

        A cancel stops either, and it raises `Cancelled`. A state that is never added holds no blocks.
        """
        cancellation = cancellation or Cancellation()
        cancellation.raise_if_cancelled()
        request = normalized_request(request)
        params, prompt = request.sampling, request.prompt_tokens
        sampler = Sampler(params, self._defaults, prompt)
        guide, unenforced = self.compiler.guide(request, cancellation)
        state = (ScoringState if request.scored_tokens else RequestState)(
            request,
            self.target.new_table(request.cache_salt),
            sampler,
            guide,
            self._stop_checker(request),
            partial(read_calls, self.tokenizer, prompt, sampler.seed),
            unenforced,
        )
        state.replay(cancellation)
        return state

    def add(self, request_id: Hashable, request: RequestState, candidates: Candidates | None = None) -> None:
        """Queue a request. With `candidates` it verifies them, and ends after its first other token."""
        state = self._open(request_id, request)
        if state.ending:
            self._end(state)
            return
        if candidates is not None:
            state.candidates = Tree.from_candidates(state.tokens[-1], normalized_candidates(candidates))
        self._scheduler.add(state)

    def propose(self, request_id: Hashable, request: RequestState, lookahead_k: int | None = None) -> None:
        """Queue a request for the drafter alone. Its one update holds the `proposal`."""
        state = self._open(request_id, request)
        wanted = self.speculator.policy.proposal_depth if lookahead_k is None else int(lookahead_k)
        depth = state.lookahead(wanted)
        if state.ending or depth == 0:
            self._answer_proposal(state, Tree(state.tokens[-1]))
        else:
            self._scheduler.add_proposal(state, min(depth, state.remaining))

    def cancel(self, request_id: Hashable) -> None:
        """End a request now, unless it has ended already."""
        if state := self._states.get(request_id):
            state.ending = Ending.CANCELLED
            self._end(state)

    def step(self, meanwhile: Callable[[], object] = lambda: None) -> list[Update]:
        """Schedule, draft, run the target once, verify, and commit.

        On a GPU, `meanwhile` costs no time: it is called while the target runs. It must not use the engine.

        An exception in one request's work ends that request, or only its speculation. One in the target's
        forward pass is raised, and the engine is then unusable: the KV cache may be half written.
        """
        schedule = self._schedule()
        self._answer_proposals(schedule.proposals)
        counts, trees = schedule.counts, self._draft(schedule.counts)
        spans = {state: _span(state, counts[state], trees.get(state)) for state in sorted(counts, key=_place)}
        if spans:
            logits = self.target.forward(list(spans.values()))
            # From here to the wait, an asynchronous backend's device is busy.
            rows, work = _logit_rows(spans), work_of(spans.values())
            sample = partial(self._sample, trees, logits, rows)
            picks = run_isolated(
                "sampling", [state for state in spans if state in trees], sample, on_failure=RequestState.fail
            )
            self.speculator.observe(spans, logits)
            meanwhile()
            self.target.backend.wait()
            for state, span in spans.items():
                if isinstance(state, ScoringState):
                    self._score(state, span, logits[rows[state]])
                else:
                    self._commit(state, span, *picks.get(state, ()))
            self.speculator.learn(work)
        if self._disk:
            self._disk.write()
        self._total_usage()
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> Stats:
        # With a sliding window there are two pools, and it is the fuller one that limits admission.
        pool = max(self.target.pool.with_window_pool, key=lambda each: each.active / each.size)
        running = self._scheduler.running
        # Only a request's last block has empty slots, and that one is never shared.
        empty_slots = sum([-state.table.num_computed_tokens % pool.block_size for state in running])
        # The table maker gives way to any request, so its blocks count as free.
        lent = pool.active if self._table_maker and self._table_maker.holds_blocks else 0
        return Stats(
            running=len(running) + len(self._scheduler.proposals),
            waiting=len(self._scheduler.waiting),
            free_blocks=pool.free + lent,
            cached_blocks=pool.cached,
            active_blocks=pool.active - lent,
            shared_blocks=0 if lent else pool.shared,
            fragmentation=empty_slots / max(1, pool.active * pool.block_size),
            acceptance_rate=self._acceptance.rate,
            lookahead_k=self.speculator.policy.current_depth,
            draft_table_progress=self._draft_table_progress,
            block_size=pool.block_size,
            disk=self._disk.stats if self._disk else DiskStats(),
            states=self._state_stats(are_lent=bool(lent)),
            usage=self._total_usage(),
            offered_by_depth=self._acceptance.offered_by_depth,
            accepted_by_depth=self._acceptance.accepted_by_depth,
            accepted_by_drafter=self._acceptance.accepted_by_drafter.copy(),
            preemptions=self._preemptions,
            copies_on_write=self.target.pool.copies_on_write,
        )

    def _total_usage(self) -> Usage:
        self._usages = [Usage._make(map(sum, zip(*self._usages, strict=True)))]
        return self._usages[0]

    def _state_stats(self, are_lent: bool) -> StateStats:
        if not (pool := self.target.pool.states):
            return StateStats()
        active = 0 if are_lent else pool.active
        return StateStats(pool.size - pool.cached - active, pool.cached, active, pool.max_active)

    @property
    def _draft_table_progress(self) -> float:
        return self._table_maker.progress if self._table_maker else 1.0

    def _stop_checker(self, request: Request) -> StopChecker:
        params, tokenizer = request.sampling, self.tokenizer
        stop_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else self._defaults.eos_token_ids)}
        # A space before the first word is dropped only at the start of a turn. A constraint reads every byte.
        is_at_start = not params.constraints and tokenizer.starts_turn(request.prompt_tokens)
        silent = tokenizer.silent_tokens_in(params.stop)
        limit = self.limits.output_limit(request)
        return StopChecker(
            tokenizer.detokenizer(is_at_start=is_at_start), params.stop, stop_tokens, limit, silent
        )

    def _open(self, request_id: Hashable, state: RequestState) -> RequestState:
        if request_id in self._states:
            raise ValueError(f"a request with the id {request_id!r} has not ended yet")
        if self._table_maker:
            self._table_maker.pause()
        self._states[request_id] = state
        state.id = request_id
        return state

    def _schedule(self) -> Schedule:
        if self._disk and (reader := self._disk.read()):
            self._count(reader, reader.newly_cached())
            self._scheduler.note_progress(reader)
        schedule = self._scheduler.schedule(self.speculator.target_costs.rows_within(SMOOTH_STEP))
        for state in schedule.admitted:
            self._count(state, state.leave_queue())
        for state in schedule.preempted:
            self._release(state)
        self._preemptions += len(schedule.preempted)
        return schedule

    def _answer_proposals(self, depths: Mapping[RequestState, int]) -> None:
        for state, tree in self.speculator.propose(depths).items():
            self._answer_proposal(state, tree)

    def _draft(self, counts: Mapping[RequestState, int]) -> dict[RequestState, Tree]:
        """A tree for each request whose newest token runs in this step."""
        ready = [
            state
            for state, count in counts.items()
            if count == state.num_uncomputed_tokens and not state.request.scored_tokens
        ]
        # Drafting waits until the first token has gone out.
        streams = [state for state in ready if state.usage.output_tokens and state.candidates is None]
        drafted = self.speculator.draft(streams, partial(_plain_work, counts))
        trees, spare_nodes = {}, MAX_STEP_NODES
        for state in ready:
            own = drafted.get(state) if state.usage.output_tokens else self.speculator.opening(state)
            trees[state] = _fit(state, state.candidates or own, spare_nodes)
            spare_nodes -= len(trees[state]) - 1
        return trees

    def _sample(
        self,
        trees: Mapping[RequestState, Tree],
        logits: Tensor,
        rows: Mapping[RequestState, slice],
        states: Sequence[RequestState],
    ) -> dict[RequestState, tuple[Picks, int]]:
        """Start to pick a token after each node, for requests whose rows of logits follow each other.

        Each request gets the picks, and its first row among them.
        """
        draws: list[Draw] = []
        tops: dict[int, int] = {}
        first_rows = []
        for state in states:
            first_rows.append(len(draws))
            draws += (state.draw(trees[state], node) for node in range(len(trees[state])))
            if (top := state.request.sampling.logprobs) is not None:
                tops |= dict.fromkeys(range(first_rows[-1], len(draws)), top)
        picks = Picks(self.target.backend, logits[rows[states[0]].start : rows[states[-1]].stop], draws, tops)
        return {state: (picks, row) for state, row in zip(states, first_rows, strict=True)}

    def _commit(
        self, state: RequestState, span: Span, picks: Picks | None = None, first_row: int = 0
    ) -> None:
        """Verify a span's tree, and pass its tokens through the stop rules one at a time.

        Nothing was picked for a prefill chunk, or for a request whose sampling failed.
        """
        root, tree, tokens = span.root_offset, span.tree, []
        path: list[int] = []
        if tree is not None and picks:
            with contained("taking a token", state, RequestState.fail):
                path = tree.walk(chosen := picks.tokens[first_row : first_row + len(tree)])
                for node in path:
                    if not (token := state.take(chosen[node], accepted=node != path[-1])):
                        break
                    if state.request.sampling.logprobs is not None:
                        token = token._replace(logprobs=picks.logprobs(first_row + node))
                    tokens.append(token)
                    if state.ending:
                        break
        state.table.keep_path(root, path[: len(tokens)])
        state.table.commit(state.tokens, root + len(tokens))

        accepted = [token.accepted for token in tokens].count(True)
        drafted = len(tree) - 1 if tree else 0
        self._count(state, Usage(0, 0, len(tokens), drafted, accepted, 1))
        # A caller's own trees say nothing about our drafter.
        if tree and drafted and state.candidates is None:
            sources = [tree.sources[node] for node in path[1 : 1 + accepted]]
            for source in sources:
                state.accepted_by_drafter[source] += 1
            self._acceptance.record(tree.depth, sources)
        if state.ending:
            self._end(state, tokens)
        elif tokens:
            self._updates.append(state.update(tokens))

    def _score(self, state: ScoringState, span: Span, logits: Tensor) -> None:
        with contained("scoring", state, RequestState.fail):
            state.score(logits, self.target.backend)
        state.table.commit(state.tokens, span.end)
        self._count(state, Usage(target_steps=1))
        if state.ending:
            self._end(state)

    def _count(self, state: RequestState, usage: Usage) -> None:
        state.usage = state.usage.plus(usage)
        self._usages.append(usage)

    def _answer_proposal(self, state: RequestState, tree: Tree) -> None:
        state.ending = Ending.ANSWERED
        self._end(state, proposal=tree.to_candidates())

    def _end(
        self, state: RequestState, tokens: Sequence[Token] = (), proposal: Candidates | None = None
    ) -> None:
        """Every ending comes through here."""
        del self._states[state.id]
        self._release(state)
        self._scheduler.remove(state)
        self._updates.append(state.update(tokens, proposal))

    def _release(self, state: RequestState) -> None:
        self.speculator.release(state)
        if self._disk:
            self._disk.release(state)


def _fit(state: RequestState, tree: Tree | None, spare_nodes: int) -> Tree:
    """Cut a tree to the free slots, and reserve them. So a tree never causes a preemption."""
    if tree is None:
        return Tree(state.tokens[-1])
    root = len(state.tokens) - 1
    depth = min(state.remaining - 1, state.table.max_tokens - len(state.tokens))
    tree = tree.cut(depth, size=min(1 + spare_nodes, state.table.max_nodes(root)))
    state.table.reserve_tree(root, len(tree))
    return tree


def _plain_work(counts: Mapping[RequestState, int]) -> Work:
    return Work.of(
        (count, count == state.num_uncomputed_tokens, state.table.num_computed_tokens + count)
        for state, count in counts.items()
    )


def _place(state: RequestState) -> tuple[bool, array[int]]:
    """Scores go last, so the rows to sample from follow each other. Neighbours read a shared prefix once."""
    return isinstance(state, ScoringState), state.table.blocks


def _span(state: RequestState, count: int, tree: Tree | None) -> Span:
    start = state.table.num_computed_tokens
    scored = state.rows_to_score(count) if isinstance(state, ScoringState) else 0
    return Span(state.table, state.tokens[start : start + count - (tree is not None)], tree, 0, scored)


def _logit_rows(spans: Mapping[RequestState, Span]) -> dict[RequestState, slice]:
    rows, start = {}, 0
    for state, span in spans.items():
        rows[state] = slice(start, start + span.num_logits)
        start += span.num_logits
    return rows
