"""Run the server."""

from argparse import Namespace
from dataclasses import fields

import uvloop

from draftline_engine import EngineSettings
from draftline_engine.settings import DEFAULT_DRAFT_MODEL, WEIGHTS
from draftline_engine.speculation.lookahead import parse_policy
from draftline_kernels import BACKENDS
from draftline_server.cli.flags import Parser, one_of, switch, whole_number
from draftline_server.logs import LEVELS, configure_logs
from draftline_server.server import serve
from draftline_server.settings import Address, ServerSettings


def add_flags(parser: Parser) -> None:
    server, engine, count, flag = ServerSettings(), EngineSettings(), whole_number(1), parser.flag
    flag("--model", str, engine.model, "the target: a hub name or a folder", "NAME")
    flag(
        "--draft-model",
        str,
        None,
        f"a smaller model with the same tokenizer, or none (default: {DEFAULT_DRAFT_MODEL} for the default "
        "model, otherwise none)",
        "NAME",
    )
    flag("--speculation", _speculation, engine.speculation, "auto, off, ladder or fixed:K", "MODE")
    flag("--weights", one_of(WEIGHTS), engine.weights, "auto, which is 16bit; int8 or int4", "KIND")
    flag("--draft-weights", one_of(WEIGHTS), engine.draft_weights, "the same; auto is int8 on cpu", "KIND")
    flag("--backend", one_of(BACKENDS), engine.backend, ", ".join(BACKENDS), "NAME")
    flag("--cpu-isa", str.lower, engine.cpu_isa, "auto, avx512_bf16, avx512, avx2 or portable", "NAME")
    flag(
        "--deterministic", switch, engine.deterministic, "make tokens independent of the batch; cpu always is"
    )
    flag("--listen", Address.parse, server.listen, "where to serve gRPC", "HOST:PORT")
    flag("--metrics-listen", Address.parse, server.metrics_listen, "where to serve /metrics", "HOST:PORT")
    flag("--kv-blocks", count, None, "blocks in the cache (default: from free memory)", "N")
    flag("--block-size", count, engine.block_size, "tokens in a block", "N")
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
    engine = EngineSettings(
        **{field.name: getattr(arguments, field.name) for field in fields(EngineSettings)}
    )
    settings = ServerSettings(
        engine, arguments.listen, arguments.metrics_listen, arguments.max_waiting, arguments.drain_seconds
    )
    uvloop.run(serve(settings))


def _speculation(text: str) -> str:
    parse_policy(text.lower())
    return text.lower()
