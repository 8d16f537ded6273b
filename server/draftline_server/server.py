"""A server's life: listen, load, serve, drain."""

import asyncio
import importlib
import logging
import signal
from contextlib import suppress

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftline.v1 import inference_pb2 as pb
from draftline_server.calls import Calls
from draftline_server.door import Door
from draftline_server.engine_client import EngineClient, engine_process
from draftline_server.errors import Fatal
from draftline_server.metrics import Metrics
from draftline_server.replies import model_info
from draftline_server.servicer import Servicer
from draftline_server.settings import MAX_REQUEST_BYTES, Address, ServerSettings
from draftline_server.statuses import service_handler

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
LAST_WRITES_SECONDS = 1

CHANNEL_OPTIONS = {
    # Otherwise a second server binds a busy port without a word, and takes half of its calls.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # Clients may ping through a long wait in the queue, or with no call open.
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.keepalive_permit_without_calls": 1,
    # A client that vanished or froze gives up its place within a minute or so.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 30_000,
    "grpc.http2.ping_timeout_ms": 30_000,
}

log = logging.getLogger(__name__)


async def serve(settings: ServerSettings) -> None:
    """Returns after a drain. Raises `Fatal` if the server cannot start, or loses its engine."""
    async with engine_process() as engine:
        await Server(settings, engine).run()


class Server:
    def __init__(self, settings: ServerSettings, engine: EngineClient) -> None:
        self._settings = settings
        self._engine = engine
        self._metrics = Metrics(lambda: engine.stats)
        self._calls = Calls(settings.engine.max_running + settings.max_waiting, self._metrics)
        self._servicer = Servicer(engine, self._calls)
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(options=list(CHANNEL_OPTIONS.items()))
        self._grpc.add_generic_rpc_handlers([service_handler(SERVICE, self._servicer)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()

    async def run(self) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, self._signals.put_nowait, stop)
        addresses = {"listen": str(self._listen()), "metrics_listen": str(self._listen_for_metrics())}
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self._set_ready(False)
        await self._grpc.start()
        log.info("loading", extra={"fields": addresses | {"model": self._settings.engine.model}})

        working = asyncio.create_task(self._work(addresses))
        try:
            await _first_of(working, asyncio.create_task(self._signals.get()))
            self._servicer.close("the server is shutting down")
            await self._set_ready(False)
            if not working.done():
                await self._drain(working)
            if working.done():
                working.result()
        finally:
            working.cancel()
            self._engine.close("the server is shutting down")
            # An open health watch would hold a graceful stop to its end, so we wait for our own calls.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._calls.wait_until_idle(), LAST_WRITES_SECONDS)
            await self._grpc.stop(LAST_WRITES_SECONDS)

    async def _work(self, addresses: dict[str, str]) -> None:
        loaded, _ = await asyncio.gather(
            self._engine.load(self._settings.engine),
            # Otherwise the first conversation would wait for this import.
            asyncio.to_thread(importlib.import_module, "transformers.utils.chat_template_utils"),
        )
        self._servicer.open(Door(loaded.tokenizer, loaded.limits), model_info(self._settings, loaded))
        await self._set_ready(True)
        details = {"backend": loaded.arithmetic, "cache_tokens": loaded.limits.cache_tokens}
        log.info("ready", extra={"fields": addresses | details})
        await self._engine.relay()

    async def _drain(self, working: asyncio.Task[None]) -> None:
        """Let the open calls finish, until the time is up or another signal comes."""
        log.info("draining", extra={"fields": {"limit_seconds": self._settings.drain_seconds}})
        idle = asyncio.create_task(self._calls.wait_until_idle())
        await _first_of(
            working, idle, asyncio.create_task(self._signals.get()), seconds=self._settings.drain_seconds
        )

    async def _set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE.full_name):
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    def _listen(self) -> Address:
        address = self._settings.listen
        try:
            return address._replace(port=self._grpc.add_insecure_port(str(address)))
        except RuntimeError as error:
            raise _cannot_listen(address, "--listen") from error

    def _listen_for_metrics(self) -> Address:
        address = self._settings.metrics_listen
        prometheus_client.disable_created_metrics()
        try:
            http, _ = prometheus_client.start_http_server(address.port, address.host, self._metrics.registry)
        except OSError as error:
            raise _cannot_listen(address, "--metrics-listen") from error
        return address._replace(port=http.server_port)


async def _first_of(*tasks: asyncio.Task[object], seconds: float | None = None) -> None:
    """Wait until one of the tasks is done, and cancel all but the first."""
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks[1:]:
        task.cancel()


def _cannot_listen(address: Address, flag: str) -> Fatal:
    return Fatal(
        f"cannot listen on {address}: the port is in use or the host is not this one, so change {flag}"
    )
