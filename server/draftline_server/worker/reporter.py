"""Sends each step's message to the server, when that keeps no device waiting."""

from collections.abc import Callable

from draftline_engine import Update
from draftline_server.worker.messages import Stepped


class Reporter:
    """Pickling many updates takes a while, so on a GPU it waits until the next step has been launched."""

    def __init__(self, send: Callable[[Stepped], None], is_asynchronous: bool) -> None:
        self._send = send
        self._is_asynchronous = is_asynchronous
        self._held: Stepped | None = None

    def add(self, message: Stepped, has_next_step: bool = False) -> None:
        self.flush()
        self._held = message
        if not (self._is_asynchronous and has_next_step) or any(map(_has_first_token, message.updates)):
            self.flush()

    def flush(self) -> None:
        message, self._held = self._held, None
        if message:
            self._send(message)


def _has_first_token(update: Update) -> bool:
    """It must not wait while the draft model reads the prompt."""
    return update.usage.output_tokens == len(update.tokens)
