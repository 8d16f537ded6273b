"""A server's life: listen, load, serve, drain."""

import asyncio
import importlib
import logging
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

import uvloop

from draftline_engine import Stats
from draftline_engine.parallel.placement import Placement
from draftline_server.errors import Fatal
from draftline_server.grpc_api.listeners import Listeners
from draftline_server.http_api.app import http_app
from draftline_server.http_api.listener import HttpListener
from draftline_server.ports import connection_limits, raise_open_file_limit
from draftline_server.security.access import Security
from draftline_server.service.inference import InferenceService
from draftline_server.settings import HttpSettings, ServerSettings
from draftline_server.telemetry.call import Trace
from draftline_server.telemetry.metrics import Metrics
from draftline_server.telemetry.metrics_port import MetricsPort
from draftline_server.worker.client import EngineClient, engine_process

LAST_WRITES_SECONDS = 1
WATCH_SECONDS = 0.5
DISK_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


def serve(settings: ServerSettings) -> None:
    """Returns after a drain. Raises `Fatal` if the server cannot start, or loses its engine.

    Threads may still be busy then, as with an import, so the caller must end the process without them.
    """
    raise_open_file_limit()
    # These read files, so they come before the event loop.
    security = Security(settings.security)
    security.start_watching()
    with _tracing(settings) as trace:
        # Not `uvloop.run`, which would wait for those threads.
        uvloop.new_event_loop().run_until_complete(_serve(settings, security, trace))


async def _serve(settings: ServerSettings, security: Security, trace: Trace | None) -> None:
    async with engine_process() as engine:
        await Server(settings, security, engine, trace).run()


class Server:
    def __init__(
        self, settings: ServerSettings, security: Security, engine: EngineClient, trace: Trace | None
    ) -> None:
        self._settings = settings
        self._security = security
        self._engine = engine
        self._metrics = Metrics(self._stats, engine.silence_seconds, security.certificate_expiry)
        for tenant in security.quotas:
            self._metrics.start_at_zero(tenant)
        self._service = InferenceService(settings, engine, security, self._metrics, trace)
        limits = connection_limits(front_ends=2 if settings.http else 1)
        self._listeners = Listeners(settings, self._service, security.identity, limits)
        self._metrics_port = MetricsPort(
            settings.metrics_listen, self._metrics.registry, self._is_ready, limits.probes
        )
        self._addresses = self._listeners.addresses | {"metrics_listen": str(self._metrics_port.address)}
        self._http = self._bind_http(settings.http, limits.service) if settings.http else None
        if self._http:
            self._addresses["http_listen"] = str(self._http.address)
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        self._is_stuck = False
        self._goaway: asyncio.Task[None] | None = None  # The loop holds a task only weakly.

    async def run(self) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, self._signals.put_nowait, stop)
        await self._report_health()
        await self._listeners.start()
        await self._metrics_port.start()
        if self._http:
            self._http.start()
        log.info("loading", extra={"fields": self._addresses | {"model": self._settings.engine.model}})
        for address in (self._settings.listen, *([self._http.address] if self._http else [])):
            self._security.warn_if_exposed(address)

        working = asyncio.create_task(self._work())
        watching = asyncio.create_task(self._watch())
        try:
            await _first_of(working, asyncio.create_task(self._signals.get()))
            self._service.close()
            await self._report_health()
            if not working.done():
                await self._drain(working)
            if working.done():
                working.result()
        finally:
            working.cancel()
            watching.cancel()
            self._engine.close("the server is shutting down")
            # gRPC's stop would use its whole grace period for an open health watch, so wait for calls here.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._service.wait_until_idle(), LAST_WRITES_SECONDS)
            await asyncio.gather(
                *(each.stop(LAST_WRITES_SECONDS) for each in (self._listeners, self._http) if each)
            )
            self._metrics_port.stop()
        if self._engine.stats().blocks and Placement.of(self._settings.engine).world_size > 1:
            await self._engine.dismiss_ranks()

    def _bind_http(self, http: HttpSettings, max_connections: int) -> HttpListener | None:
        app = http_app(self._settings, http, self._service, self._is_ready)
        try:
            return HttpListener(http.listen, app, self._security.identity, max_connections)
        except Fatal as error:
            if not http.is_optional:
                raise
            log.warning("not serving HTTP", extra={"fields": {"reason": str(error)}})
            return None

    async def _work(self) -> None:
        loaded, _ = await asyncio.gather(
            self._engine.load(self._settings.engine),
            # Otherwise the first chat request would wait for this import.
            asyncio.to_thread(importlib.import_module, "transformers.utils.chat_template_utils"),
        )
        self._service.open(loaded)
        await self._report_health()
        details = {"backend": loaded.arithmetic, "cache_tokens": loaded.limits.cache_tokens}
        log.info("ready", extra={"fields": self._addresses | details})
        await self._engine.relay()

    async def _watch(self) -> NoReturn:
        """Fails both probes while the engine does not answer."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            is_stuck = self._engine.silence_seconds() > self._settings.stuck_seconds
            if is_stuck != self._is_stuck:
                self._is_stuck = is_stuck
                await self._report_health()
                log.warning("the engine is stuck" if is_stuck else "the engine answers again")

    async def _drain(self, working: asyncio.Task[None]) -> None:
        """Let open calls and writes to disk finish, until the time is up or another signal comes."""
        log.info("draining", extra={"fields": {"limit_seconds": self._settings.drain_seconds}})
        # Longer than the drain, so that calls end with our status and not with gRPC's cancel.
        limit = self._settings.drain_seconds + 2 * LAST_WRITES_SECONDS
        self._goaway = asyncio.create_task(self._listeners.send_clients_away(limit))
        idle = asyncio.create_task(self._finish_work())
        await _first_of(
            working, idle, asyncio.create_task(self._signals.get()), seconds=self._settings.drain_seconds
        )

    async def _finish_work(self) -> None:
        await self._service.wait_until_idle()
        while self._engine.stats().disk.unwritten_blocks:
            await asyncio.sleep(DISK_POLL_SECONDS)

    def _stats(self) -> Stats:
        return self._service.stats()

    def _is_ready(self) -> bool:
        return self._service.is_open and not self._is_stuck

    async def _report_health(self) -> None:
        is_ready = self._is_ready()
        self._metrics.ready.set(is_ready)
        await self._listeners.report(not self._is_stuck, is_ready)


@contextmanager
def _tracing(settings: ServerSettings) -> Iterator[Trace | None]:
    if not settings.otlp_endpoint:
        yield None
        return
    try:
        from draftline_server.telemetry.tracing import Tracing
    except ImportError:
        raise Fatal(
            "--otlp-endpoint needs OpenTelemetry: install draftline with its extra, [tracing]"
        ) from None
    with closing(Tracing(settings.otlp_endpoint, settings.engine.model)) as tracing:
        yield tracing.record


async def _first_of(*tasks: asyncio.Task[object], seconds: float | None = None) -> None:
    """Wait until any of the tasks is done, and then cancel all except `tasks[0]`."""
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks[1:]:
        task.cancel()
