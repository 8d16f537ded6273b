"""Keeps an exception in one request's work from ending the engine, and so every other request."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from draftline_engine.scheduling.request_state import RequestState

Result = TypeVar("Result")
Handler = Callable[[RequestState], None]

logger = logging.getLogger(__name__)


class contained:  # A class, since every request enters it in each step, and a generator is slower.
    """Wraps one request's work. An exception is logged, and `on_failure` deals with the request."""

    __slots__ = ("_action", "_on_failure", "_state")

    def __init__(self, action: str, state: RequestState, on_failure: Handler) -> None:
        self._action, self._state, self._on_failure = action, state, on_failure

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is None or not _is_fault(error):
            return False
        logger.error("%s failed for request %r", self._action, self._state.id, exc_info=error)
        self._on_failure(self._state)
        return True


@contextmanager
def logged(action: str) -> Iterator[None]:
    """Wraps work that no request depends on. An exception is only logged."""
    try:
        yield
    except Exception:
        logger.exception("%s failed", action)


def run_isolated(
    action: str,
    states: Sequence[RequestState],
    run: Callable[[Sequence[RequestState]], Mapping[RequestState, Result]],
    on_failure: Handler,
    undo: Handler = lambda state: None,
) -> Mapping[RequestState, Result]:
    """Run the requests as one batch. If that raises, run each alone, so that only the culprit fails.

    `undo` drops what the failed batch left behind for a request. A culprit has no result.
    """
    if len(states) > 1:
        try:
            return run(states)
        except BaseException as error:
            if not _is_fault(error):
                raise
            logger.exception("%s failed for a batch of %d requests, which now run alone", action, len(states))
        for state in states:
            undo(state)
    results: dict[RequestState, Result] = {}
    for state in states:
        with contained(action, state, on_failure):
            results |= run([state])
    return results


def _is_fault(error: BaseException) -> bool:
    """Not an interrupt or an exit. A Rust library's panic is no `Exception`, and has no importable class."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
