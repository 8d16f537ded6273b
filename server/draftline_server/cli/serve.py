"""Run the server."""

import logging
import os
import re
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from draftline_engine import EngineSettings
from draftline_engine.loading import follow
from draftline_engine.parallel.placement import Placement
from draftline_server.address_space import limit_malloc_arenas
from draftline_server.cli.engine_flags import add_model_flags, engine_settings
from draftline_server.cli.flags import Parser, byte_size, one_of, whole_number
from draftline_server.errors import Fatal
from draftline_server.grpc_api.statuses import is_worth_logging
from draftline_server.server import serve
from draftline_server.settings import (
    DEFAULT_HTTP_LISTEN,
    DEFAULT_LISTEN,
    Address,
    HttpSettings,
    SecuritySettings,
    ServerSettings,
)
from draftline_server.telemetry.logs import LEVELS, configure_logs

EXIT_SECONDS = 2  # For the last lines, if nobody reads them.


def add_flags(parser: Parser) -> None:
    server, engine, count, flag = ServerSettings(), EngineSettings(), whole_number(1), parser.flag
    add_model_flags(parser)
    flag(
        "--cpu-isa",
        str.lower,
        engine.cpu_isa,
        "auto, avx512_bf16, avx512, avx2, arm_bf16, arm_i8mm, arm_dotprod or portable",
        "NAME",
    )
    flag("--listen", Address.parse, server.listen, "where to serve gRPC", "HOST:PORT")
    flag(
        "--metrics-listen",
        Address.parse,
        server.metrics_listen,
        "where to serve /metrics and /health",
        "HOST:PORT",
    )
    flag(
        "--http-listen",
        _address_or_none,
        None,
        f"where to serve OpenAI's API, or none (default: {DEFAULT_HTTP_LISTEN}, but none with --listen)",
        "HOST:PORT",
    )
    flag("--served-model-name", str, None, "the model's name over HTTP (default: --model)", "NAME")
    flag(
        "--http-allowed-hosts", _names, None, "on loopback: further names that a Host header may have", "A,B"
    )
    flag(
        "--http-allowed-origins",
        _origins,
        None,
        "web pages that may call, as https://example.com, or *",
        "A,B",
    )
    flag("--health-listen", Address.parse, None, "a further port with only health, and no TLS", "HOST:PORT")
    flag("--tls-cert", Path, None, "the server's certificate chain, in PEM; turns TLS on", "FILE")
    flag("--tls-key", Path, None, "its private key", "FILE")
    flag("--tls-client-ca", Path, None, "clients need a certificate from this authority", "FILE")
    flag("--auth-tokens", Path, None, "calls need one of these bearer tokens: lines of TENANT TOKEN", "FILE")
    flag("--max-running", count, engine.max_running, "requests that run at once", "N")
    flag("--max-waiting", whole_number(0), server.max_waiting, "requests that may wait beside those", "N")
    flag(
        "--threads", whole_number(1, 1024), None, "compute threads (default: the cores within the quota)", "N"
    )
    flag(
        "--draft-table-seconds",
        whole_number(0),
        engine.draft_table_seconds,
        "idle time for making the draft table; 0 makes none",
        "N",
    )
    flag("--cache-dir", str, None, "keeps the prefix cache and the draft table between starts", "FOLDER")
    flag(
        "--cache-dir-size",
        byte_size,
        None,
        "for the prefix cache there, such as 20Gi; 0 keeps none (default: a tenth of the volume)",
        "SIZE",
    )
    flag("--drain-seconds", whole_number(0), server.drain_seconds, "time for calls to finish on SIGTERM", "N")
    flag("--stuck-seconds", count, server.stuck_seconds, "liveness fails if a step takes longer", "N")
    flag(
        "--write-seconds",
        count,
        server.write_seconds,
        "a call ends if its client reads nothing, or uploads, for longer",
        "N",
    )
    flag("--otlp-endpoint", _collector, None, "where to send traces, as OTLP over gRPC", "URL")
    flag("--log-level", one_of(LEVELS), "info", ", ".join(LEVELS), "LEVEL")


def run(arguments: Namespace) -> NoReturn:
    # Until the server takes the signal over. A container's first process would ignore it by default.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    limit_malloc_arenas()
    configure_logs(arguments.log_level).addFilter(is_worth_logging)
    engine = engine_settings(arguments)
    if Placement.of(engine, insist=True).rank:
        _follow(engine)
    settings = ServerSettings(
        engine,
        arguments.listen,
        arguments.metrics_listen,
        arguments.max_waiting,
        arguments.drain_seconds,
        arguments.stuck_seconds,
        arguments.health_listen,
        SecuritySettings(*(getattr(arguments, name) for name in SecuritySettings._fields)),
        arguments.otlp_endpoint,
        arguments.write_seconds,
        _http_settings(arguments),
        arguments.served_model_name,
    )
    try:
        serve(settings)
    except Fatal as error:
        _exit(1, f"draftline: {error}")
    _exit(0)


def _exit(status: int, message: str = "") -> NoReturn:
    """Skips Python's own shutdown, which waits for busy threads, and can crash under one in native code."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
    signal.alarm(EXIT_SECONDS)
    logging.shutdown()
    if message:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
    os._exit(status)


def _http_settings(arguments: Namespace) -> HttpSettings | None:
    # A command line that chose its ports before there was HTTP must not open another.
    is_default = arguments.http_listen is None and arguments.listen is DEFAULT_LISTEN
    listen = DEFAULT_HTTP_LISTEN if is_default else arguments.http_listen
    if not isinstance(listen, Address):
        return None
    return HttpSettings(
        listen, is_default, arguments.http_allowed_hosts or (), arguments.http_allowed_origins or ()
    )


def _address_or_none(text: str) -> Address | str:
    return text if text.lower() == "none" else Address.parse(text)


def _names(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _origins(text: str) -> list[str]:
    origins = [name.removesuffix("/") for name in _names(text)]
    if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*]+", origin) for origin in origins):
        raise ValueError("must list origins such as https://example.com:8443, or be *")
    return origins


def _collector(text: str) -> str:
    with suppress(ValueError):
        if (url := urlsplit(text)).scheme in ("http", "https") and url.hostname and url.port != 0:
            return url.geturl()
    raise ValueError("must be a URL such as http://collector:4317")


def _follow(engine: EngineSettings) -> None:
    # torchrun signals every rank, and rank 0 needs the others while it drains.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    follow(engine)
