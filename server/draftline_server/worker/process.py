"""The child process that runs the engine, so that streams never compete with a step for the GIL."""

import gc
import importlib
import logging
import os
import queue
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from draftline_engine import LoadError, Update
from draftline_engine.core import EngineCore
from draftline_engine.loading import load_core
from draftline_server.errors import Fatal
from draftline_server.worker.command_handler import CommandHandler
from draftline_server.worker.connection import Connection, LogForwarder
from draftline_server.worker.messages import Leave, Loaded, Stepped
from draftline_server.worker.reporter import Reporter

IDLE_SECONDS = 1  # The engine frees its working memory after this long without a command.
TABLE_IDLE_SECONDS = 30  # After this long, it works on its draft table.
YOUNG_OBJECTS = 50_000  # Start a collection. With the default of 700, a large batch has dozens in each step.


def main(descriptor: int) -> None:
    # A terminal or a supervisor signals the whole group, and the server needs its engine while it drains.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    server = Connection(descriptor, lambda message: _leave() if message == Leave() else inbox.put(message))

    _import_libraries()
    try:
        engine = load_core(inbox.get())
        handler = CommandHandler(engine, inbox.put)
    except (LoadError, Fatal) as error:
        server.send(error)
        return
    calm_the_collector()
    backend = engine.target.backend
    server.send(Loaded(engine.tokenizer, engine.limits, backend.name, backend.description, engine.stats()))
    # Only from here on: progress and start-up errors belong on standard error.
    logging.basicConfig(handlers=[LogForwarder(server)], force=True)
    logging.getLogger("draftline_engine").setLevel(logging.INFO)  # The server filters by its own level.
    logging.captureWarnings(True)

    reporter = Reporter(server.send, backend.is_asynchronous)

    def report(updates: list[Update]) -> None:
        reporter.add(
            Stepped(updates, engine.stats(), handler.newest_id, handler.num_preparing), engine.has_work
        )

    def make_table() -> None:
        while engine.has_idle_work and inbox.empty() and not handler.num_preparing:
            engine.idle_step()
            report([])

    def write_blocks() -> None:
        while engine.has_unwritten_blocks and inbox.empty():
            engine.write_blocks()
            report([])

    while True:
        if not engine.has_work:
            write_blocks()
        # Every command is followed by a message, which is how the server knows that we are not stuck.
        refusals = [] if engine.has_work else handler.handle(*_wait_for_command(inbox, engine, make_table))
        for _ in range(inbox.qsize()):  # Not until it is empty: a flood would keep the step from running.
            refusals += handler.handle(*inbox.get())
        report(refusals + engine.step(reporter.flush))


def _wait_for_command(
    inbox: queue.SimpleQueue[Any], engine: EngineCore, make_table: Callable[[], None]
) -> Any:
    release = engine.target.backend.release_working_memory
    chores = (IDLE_SECONDS, release), (TABLE_IDLE_SECONDS - IDLE_SECONDS, make_table), (IDLE_SECONDS, release)
    for seconds, chore in chores:
        with suppress(queue.Empty):
            return inbox.get(timeout=seconds)
        chore()
    return inbox.get()


def calm_the_collector() -> None:
    """Loaded objects never become garbage, and a step's thousands are freed by their reference counts."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


def _leave() -> NoReturn:
    from draftline_engine.parallel.launch import dismiss_ranks

    dismiss_ranks()
    os._exit(0)


def _import_libraries() -> None:
    """With the collector off: the imports make millions of objects and no garbage."""
    gc.disable()
    importlib.import_module("draftline_engine.startup.assembly")
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    main(int(sys.argv[1]))
