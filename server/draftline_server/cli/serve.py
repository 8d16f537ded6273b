"""Run the server."""

import signal
from argparse import Namespace

import uvloop

from draftline_engine import EngineSettings, LoadError
from draftline_engine.loading import follow
from draftline_engine.parallel.placement import Placement
from draftline_server.cli.engine_flags import add_model_flags, engine_settings
from draftline_server.cli.flags import Parser, one_of, whole_number
from draftline_server.errors import Fatal
from draftline_server.logs import LEVELS, configure_logs
from draftline_server.server import serve
from draftline_server.settings import Address, ServerSettings


def add_flags(parser: Parser) -> None:
    server, engine, count, flag = ServerSettings(), EngineSettings(), whole_number(1), parser.flag
    add_model_flags(parser)
    flag("--cpu-isa", str.lower, engine.cpu_isa, "auto, avx512_bf16, avx512, avx2 or portable", "NAME")
    flag("--listen", Address.parse, server.listen, "where to serve gRPC", "HOST:PORT")
    flag("--metrics-listen", Address.parse, server.metrics_listen, "where to serve /metrics", "HOST:PORT")
    flag("--max-running", count, engine.max_running, "requests that run at once", "N")
    flag("--max-waiting", whole_number(0), server.max_waiting, "requests that may wait beside those", "N")
    flag("--prompt-budget", count, None, "prompt tokens in one step (default: the backend's)", "N")
    flag(
        "--threads", whole_number(1, 1024), None, "compute threads (default: the cores within the quota)", "N"
    )
    flag("--drain-seconds", whole_number(0), server.drain_seconds, "time for calls to finish on SIGTERM", "N")
    flag("--log-level", one_of(LEVELS), "info", ", ".join(LEVELS), "LEVEL")


def run(arguments: Namespace) -> None:
    configure_logs(arguments.log_level)
    engine = engine_settings(arguments)
    try:
        if Placement.of(engine, insist=True).rank:
            _follow(engine)
    except LoadError as error:
        raise Fatal(str(error)) from None
    settings = ServerSettings(
        engine, arguments.listen, arguments.metrics_listen, arguments.max_waiting, arguments.drain_seconds
    )
    uvloop.run(serve(settings))


def _follow(engine: EngineSettings) -> None:
    # torchrun signals every rank, and the first needs the others while it drains.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    follow(engine)
