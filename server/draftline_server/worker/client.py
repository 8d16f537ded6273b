"""The server's end of the engine process."""

import asyncio
import itertools
import logging
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from draftline_engine import Ending, EngineSettings, InvalidRequest, Stats, Update
from draftline_server.errors import Fatal, ModelFault, Unavailable
from draftline_server.worker.messages import HEADER, Add, Leave, Loaded, Logged, Propose, Stepped, frame
from draftline_server.worker.outbox import Outbox

EXIT_SECONDS = 2  # How long to wait for a killed engine to be gone. A lost mount can hold it for ever.
POLL_SECONDS = 0.01

log = logging.getLogger(__name__)


class Updates:
    """The updates of one call's requests, each with the time at which it came.

    The engine never waits for a reader. What piles up here is bounded by the requests' outputs.
    """

    def __init__(self, request_ids: Sequence[Hashable]) -> None:
        self._places = {request_id: place for place, request_id in enumerate(request_ids)}
        self._queue: asyncio.Queue[tuple[Update, float] | Unavailable] = asyncio.Queue()

    def put(self, item: tuple[Update, float] | Unavailable) -> None:
        self._queue.put_nowait(item)

    def clear(self) -> None:
        self._queue = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update, float]]:
        """With the place of each one's request among those that were submitted, until all have ended."""
        while self._places:
            item = await self._queue.get()
            if isinstance(item, Unavailable):
                raise item
            update, arrival = item
            if update.ending is Ending.INVALID:
                raise InvalidRequest(update.reason)
            if update.ending is Ending.ERROR:
                raise ModelFault(update.reason)
            place = self._places.pop(update.request_id) if update.ending else self._places[update.request_id]
            yield place, update, arrival


class EngineClient:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._stats = Stats()
        self._num_preparing = 0
        self._process = process
        self._reader = reader
        self._writer = writer
        self._outbox = Outbox(self._write)
        self._ids = itertools.count()
        self._open: dict[Hashable, Updates] = {}
        self._closed: str | None = None
        self._silent_since: float | None = None  # `None` while the worker has no work.

    def stats(self) -> Stats:
        """Requests on their way to the scheduler count as waiting."""
        waiting = self._stats.waiting + self._num_preparing + self._outbox.num_unsent
        return replace(self._stats, waiting=waiting)

    def silence_seconds(self) -> float:
        """How long the worker has had work and sent no message. It sends one after every step."""
        since = self._silent_since
        return 0.0 if since is None else time.monotonic() - since

    async def load(self, settings: EngineSettings) -> Loaded:
        self._writer.write(frame(settings))
        # On a thread, since unpickling the tokenizer imports modules.
        loaded: Loaded | Exception = await asyncio.to_thread(pickle.loads, await self._receive())
        if isinstance(loaded, Exception):
            raise Fatal(str(loaded))
        self._stats = loaded.stats
        return loaded

    async def relay(self) -> NoReturn:
        """Hand each step's updates to their requests. Raises `Fatal` when the engine dies."""
        while True:
            message: Stepped | Logged = pickle.loads(await self._receive())
            if isinstance(message, Logged):
                log.log(message.level, message.event, extra={"fields": message.fields})
            else:
                self._deliver(message)

    @contextmanager
    def submit(self, *commands: Add | Propose) -> Iterator[Updates]:
        """Start some requests, and cancel those that have not ended when the block is left."""
        if self._closed:
            raise Unavailable(self._closed)
        request_ids = [next(self._ids) for _ in commands]
        updates = Updates(request_ids)
        try:
            for request_id, command in zip(request_ids, commands, strict=True):
                self._outbox.add(request_id, command)
                self._open[request_id] = updates
            yield updates
        finally:
            # An error's traceback keeps `updates` alive until the client has read the status.
            updates.clear()
            for request_id in request_ids:
                if self._open.pop(request_id, None):
                    self._outbox.cancel(request_id)

    async def dismiss_ranks(self) -> None:
        """Otherwise those that torchrun started would take the engine's end for a crash."""
        self._write(frame(Leave()))
        with suppress(TimeoutError):
            await asyncio.wait_for(_exit_status(self._process), EXIT_SECONDS)

    def close(self, reason: str) -> None:
        """End every request as unavailable, and take no more."""
        self._closed = self._closed or reason
        while self._open:
            self._open.popitem()[1].put(Unavailable(reason))

    def _deliver(self, stepped: Stepped) -> None:
        self._stats, self._num_preparing, now = stepped.stats, stepped.num_preparing, time.monotonic()
        self._outbox.acknowledge(stepped.newest_id)
        has_work = self._stats.running or self._stats.waiting or not self._outbox.is_acknowledged
        self._silent_since = now if has_work else None
        for update in stepped.updates:
            if updates := self._open.get(update.request_id):
                updates.put((update, now))
                if update.ending:
                    del self._open[update.request_id]

    def _write(self, data: bytes) -> None:
        # uvloop raises on a closed socket. `relay` is about to report that the engine has died.
        if not self._writer.is_closing():
            self._writer.write(data)
        self._silent_since = self._silent_since or time.monotonic()

    async def _receive(self) -> bytes:
        try:
            header = await self._reader.readexactly(HEADER.size)
            return await self._reader.readexactly(*HEADER.unpack(header))
        except (asyncio.IncompleteReadError, ConnectionError):
            self.close("the engine process died")
            code = await _exit_status(self._process)
            if code == -9:
                raise Fatal(
                    "the engine process was killed: if memory ran out, lower --kv-blocks or raise the limit"
                ) from None
            raise Fatal(f"the engine process died with status {code}: see its output above") from None


@asynccontextmanager
async def engine_process() -> AsyncIterator[EngineClient]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P keeps the working folder, which may hold anything, off the child's import path.
        command = [sys.executable, "-P", "-m", "draftline_server.worker.process", str(theirs.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        yield EngineClient(process, reader, writer)
    finally:
        writer.close()
        process.kill()
        with suppress(TimeoutError):
            await asyncio.wait_for(_exit_status(process), EXIT_SECONDS)


async def _exit_status(process: subprocess.Popen[bytes]) -> int:
    while (status := process.poll()) is None:
        await asyncio.sleep(POLL_SECONDS)
    return status
