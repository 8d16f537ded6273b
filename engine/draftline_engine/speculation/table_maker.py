"""Fills the draft table while the engine is idle, from text that the target writes unprompted.

A chat model is shown the start of a user's turn, invents the question, and then answers it (as in Magpie,
arXiv 2406.08464). Beside those texts, each step runs a few tokens of the vocabulary that have no entry yet.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from draftline_engine.chat.tokenizer import Tokenizer
from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.isolation import logged
from draftline_engine.speculation.bridge import template_seams
from draftline_engine.speculation.contexts import contexts_of
from draftline_engine.speculation.successors import KEY_LENGTH, Successors, SuccessorTable
from draftline_engine.speculation.table_file import TableFile
from draftline_engine.tree import MAX_NODES, ROOT, Tree
from draftline_kernels import Draw
from draftline_kernels.draw import NO_TOKEN

CAPACITY = 2**19  # Entries.
FULL = 0.98  # Of the capacity. Work ends here, so that no entry is pushed out.
QUESTION_TOKENS, ANSWER_TOKENS = 40, 128
QUESTION_TEMPERATURE, ANSWER_TEMPERATURE = 1.1, 0.7
MIN_P = 0.01
TEXTS_SHARE, VOCABULARY_SHARE = 1 / 7, 1 / 32  # Their rows in a step, as shares of the prefill budget.
EVICTED_SHARE = 1 / 16  # Of the KV cache: it pushes no more than that out of the prefix cache.
SAVE_SECONDS = 60
SALT = "\0draft table"  # For the opening's blocks, which hold only the template's text.


class Script(NamedTuple):
    """The tokens around an invented question."""

    opening: list[int]
    turn_change: list[int]  # Empty without a chat template: the text then has one part.
    endings: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, eos_token_ids: frozenset[int], room: int) -> Script:
        seams = [tokenizer.encode_markup(seam) for seam in template_seams(tokenizer, ["user"])]
        if seams and seams[0] and sum(map(len, seams)) + QUESTION_TOKENS < room:
            return cls(seams[0], seams[1], eos_token_ids | {*seams[1][:1]})
        return cls(tokenizer.encode("")[:1] or [min(eos_token_ids, default=0)], [], eos_token_ids)


@dataclass(slots=True, eq=False)
class Text:
    table: BlockTable
    tokens: list[int]
    seed: int
    is_question: bool
    remaining: int  # Of the question, or of the answer.


class TableMaker:
    def __init__(
        self,
        target: ModelRunner,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        prefill_budget: int,
        max_seconds: float,
        file: TableFile | None,
    ) -> None:
        self.table = SuccessorTable(CAPACITY, memory=np.inf)
        self._seconds = self._saved_seconds = file.load(self.table, target.vocabulary_size) if file else 0.0
        self._target = target
        self._prefill_budget = prefill_budget
        self._max_seconds = max_seconds
        self._file = file
        pool = target.pool
        self._room = min(target.context_length, pool.rope_switch or target.context_length)
        self._room = min(self._room, pool.size * pool.block_size // 2)
        self._script = Script.of(tokenizer, eos_token_ids, self._room)
        self._seeds = count(len(self.table))  # A table that goes on after a restart gets new texts.
        self._next_token = 0  # Of the vocabulary. Low ids are the frequent ones.
        self._stem = target.new_table(SALT)  # Holds the opening, but for its last token.
        self._texts: list[Text] = []
        self._max_texts = 0
        self._is_stopped = self._room <= len(self._script.opening)  # Or by an exception.

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        if self._is_stopped or not self._max_seconds:
            return 1.0
        return min(1.0, max(self._seconds / self._max_seconds, len(self.table) / (FULL * CAPACITY)))

    @property
    def holds_blocks(self) -> bool:
        return bool(self._stem.blocks)

    def step(self) -> None:
        """One forward pass. The engine must have no request, and must call `pause` before it takes one."""
        start = time.perf_counter()
        self._is_stopped = True  # It stays so if there is an exception.
        with logged("making the draft table"):
            if self._prefill_stem():
                self._write()
            self._is_stopped = False
        self._seconds += time.perf_counter() - start
        if self.progress == 1:
            self.pause()
        # More often at first, when a save is cheap and a second of work teaches the most.
        is_due = self._seconds >= self._saved_seconds + min(max(1, self._saved_seconds), SAVE_SECONDS)
        if self._file and (self.progress == 1 or is_due):
            self._file.save(self.table, self._seconds)
            self._saved_seconds = self._seconds

    def pause(self) -> None:
        """Give back every block. Unfinished texts are dropped, and what they have taught stays."""
        while self._texts:
            self._texts.pop().table.discard()
        self._stem.release()

    def _prefill_stem(self) -> bool:
        """Returns whether it was ready. Otherwise this was the step's forward pass."""
        opening, stem, pool = self._script.opening, self._stem, self._target.pool.with_window_pool[-1]
        if not stem.blocks:
            spare = max(pool.free, int(EVICTED_SHARE * pool.size)) - pool.blocks_for(len(opening) + MAX_NODES)
            each = pool.blocks_for(QUESTION_TOKENS + len(self._script.turn_change) + ANSWER_TOKENS) + 1
            self._max_texts = max(1, min(spare // each, int(TEXTS_SHARE * self._prefill_budget)))
            if states := pool.states:
                spare_states = max(states.free, int(EVICTED_SHARE * states.size))
                self._max_texts = max(1, min(self._max_texts, spare_states - 1))
            stem.start_from(stem.find_prefix(opening))
            stem.reserve(len(opening))
        if not (unseen := opening[stem.num_computed_tokens : -1][: self._max_texts]):
            return True
        self._target.forward([Span(stem, unseen)])
        stem.advance(opening, stem.num_computed_tokens + len(unseen))
        return False

    def _write(self) -> None:
        self._start_texts()
        texts, words = self._texts, self._unknown_words()
        spans = [Span(t.table, t.tokens[t.table.num_computed_tokens : -1], Tree(t.tokens[-1])) for t in texts]
        logits = self._target.forward([*spans, Span(self._stem, [], words)])
        contexts = contexts_of([*(text.tokens for text in texts), *([t] for t in words.tokens)], KEY_LENGTH)
        self.table.learn(
            contexts, np.zeros(len(contexts), np.int64), Successors.of(logits, self._target.backend)()
        )

        temperatures = (QUESTION_TEMPERATURE if text.is_question else ANSWER_TEMPERATURE for text in texts)
        draws = [
            Draw(t.seed, len(t.tokens), heat, min_p=MIN_P)
            for t, heat in zip(texts, temperatures, strict=True)
        ]
        drawn = self._target.backend.sample(logits[: len(texts)], draws, 1).token_ids
        for text, (token,) in zip(texts[:], drawn, strict=True):
            text.table.advance(text.tokens, len(text.tokens))
            if not self._continue(text, token):
                texts.remove(text)
                text.table.discard()

    def _start_texts(self) -> None:
        """One in each step, so that their turn changes and their longest contexts do not coincide."""
        opening, table = self._script.opening, self._target.new_table(SALT, is_scratch=True)
        if len(self._texts) < self._max_texts and table.could_hold(
            prefix := table.find_prefix(opening), len(opening)
        ):
            table.start_from(prefix)
            table.reserve(len(opening))
            is_question = bool(self._script.turn_change)
            remaining = QUESTION_TOKENS if is_question else ANSWER_TOKENS
            self._texts.append(Text(table, list(opening), next(self._seeds), is_question, remaining))

    def _continue(self, text: Text, token: int) -> bool:
        """Returns whether the text goes on, with slots for its next rows."""
        text.remaining -= 1
        if text.remaining and token != NO_TOKEN and token not in self._script.endings:
            text.tokens.append(token)
        elif text.is_question:
            text.tokens += self._script.turn_change
            text.is_question, text.remaining = False, ANSWER_TOKENS
        else:
            return False
        return len(text.tokens) <= self._room and text.table.reserve(len(text.tokens))

    def _unknown_words(self) -> Tree:
        """The next tokens that have no entry, each as the first after the opening."""
        stem, tree = self._stem, Tree(self._script.opening[-1])
        most = stem.max_nodes(stem.num_computed_tokens) - 1
        most = min(most, max(1, int(VOCABULARY_SHARE * self._prefill_budget)))
        tokens = np.arange(self._next_token, min(self._next_token + 8 * most, self._target.vocabulary_size))
        is_known = self.table.knows(contexts_of(tokens[:, None].tolist()), np.zeros_like(tokens))
        for token in tokens[~is_known][:most].tolist():
            tree.add(ROOT, token)
        is_full = len(tree) > most > 0
        self._next_token = tree.tokens[-1] + 1 if is_full else self._next_token + len(tokens)
        stem.reserve_tree(stem.num_computed_tokens, len(tree))
        return tree
