"""Admits inference calls, and accounts for each when it ends."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from draftline_engine import Update
from draftline_server.errors import Overloaded
from draftline_server.metrics import Metrics
from draftline_server.statuses import Context, refusal_for

LOGGED_LABEL_LENGTH = 1024

# The client's clock runs its deadline out first, and its cancel arrives a moment before ours would.
DEADLINE_SLACK_SECONDS = 0.05

log = logging.getLogger(__name__)


class Call:
    def __init__(self, metrics: Metrics) -> None:
        self.start = time.monotonic()
        self.last: Update | None = None
        self._metrics = metrics
        self._last_time = self.start

    def note(self, update: Update, arrival: float) -> float:
        """Take in an update. Returns the time that each of its tokens took."""
        elapsed, tokens = arrival - self._last_time, len(update.tokens)
        if tokens and self.last is None:
            self._metrics.queue_time.observe(update.queue_seconds)
            self._metrics.time_to_first_token.observe(elapsed)
        else:
            for _ in range(tokens):
                self._metrics.time_between_tokens.observe(elapsed / tokens)
        self.last, self._last_time = update, arrival
        return elapsed / max(1, tokens)


class Calls:
    def __init__(self, capacity: int, metrics: Metrics) -> None:
        self._capacity = capacity
        self._metrics = metrics
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @contextmanager
    def admit(self, rpc: str, session_id: str, context: Context) -> Iterator[Call]:
        call, outcome = Call(self._metrics), "cancelled"
        self._open += 1
        self._idle.clear()
        try:
            if self._open > self._capacity:
                raise Overloaded(f"the queue is full, with {self._capacity} requests running or waiting")
            yield call
            if call.last and call.last.ending:
                outcome = call.last.ending.value
        except Exception as error:
            outcome = refusal_for(error).outcome
            raise
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()
            remaining = context.time_remaining()
            if outcome == "cancelled" and remaining is not None and remaining < DEADLINE_SLACK_SECONDS:
                outcome = "deadline"
            self._account(call, rpc, session_id, outcome)

    async def wait_until_idle(self) -> None:
        await self._idle.wait()

    def _account(self, call: Call, rpc: str, session_id: str, outcome: str) -> None:
        seconds = time.monotonic() - call.start
        self._metrics.requests.labels(outcome).inc()
        if call.last and call.last.ending:
            self._metrics.request_duration.observe(seconds)
        fields = {"rpc": rpc, "session_id": session_id[:LOGGED_LABEL_LENGTH], "outcome": outcome}
        usage = call.last.usage._asdict() if call.last else {}
        log.info("request", extra={"fields": fields | {"seconds": round(seconds, 3)} | usage})
