"""The flags that decide what is loaded and how much memory it takes, which `serve` and `plan` share."""

from argparse import Namespace
from dataclasses import fields

from draftline_engine import EngineSettings
from draftline_engine.settings import (
    DEFAULT_DRAFT_MODEL,
    KV_CACHE_BITS,
    MTP,
    SELF,
    WEIGHTS,
    parse_speculation,
)
from draftline_kernels import BACKENDS
from draftline_server.cli.flags import Parser, one_of, switch, whole_number


def add_model_flags(parser: Parser) -> None:
    engine, count, flag = EngineSettings(), whole_number(1), parser.flag
    flag(
        "--model",
        str,
        engine.model,
        "the target, or a LoRA adapter: a folder, a hub name with any @revision, "
        "FILE.gguf or owner/repo:FILE.gguf",
        "NAME",
    )
    flag(
        "--draft-model",
        _drafter,
        None,
        f"a smaller model; an EAGLE-3 head; {SELF}, for the target at 4 bits; "
        f"{MTP}, for the target's prediction layer; or none "
        f"(default: {DEFAULT_DRAFT_MODEL} for the default model, otherwise none)",
        "NAME",
    )
    flag("--speculation", _speculation, engine.speculation, "auto, off, ladder or fixed:K", "MODE")
    flag(
        "--weights",
        one_of(WEIGHTS),
        engine.weights,
        "16bit, int8 or int4; auto is 16bit, or a quantized checkpoint's own",
        "KIND",
    )
    flag(
        "--draft-weights",
        one_of(WEIGHTS),
        engine.draft_weights,
        f"the same; auto is int8 on cpu unless quantized, and int4 for {SELF}",
        "KIND",
    )
    flag("--backend", one_of(BACKENDS), engine.backend, ", ".join(BACKENDS), "NAME")
    flag(
        "--deterministic", switch, engine.deterministic, "make tokens independent of the batch; cpu always is"
    )
    flag(
        "--tensor-parallel", whole_number(1, 256), engine.tensor_parallel, "ranks that share the target", "N"
    )
    flag("--kv-blocks", count, None, "blocks in the KV cache (default: from free memory)", "N")
    flag("--kv-cache-bits", _kv_cache_bits, engine.kv_cache_bits, "16, or 8 to hold more tokens", "BITS")
    flag(
        "--recurrent-states",
        count,
        None,
        "for a hybrid model: one for each running request, and for each saved prefix "
        "(default: as much memory as the blocks take)",
        "N",
    )
    flag("--block-size", count, engine.block_size, "tokens in a block", "N")
    flag("--prompt-budget", count, None, "prefill tokens in one step (default: the backend's)", "N")


def engine_settings(arguments: Namespace) -> EngineSettings:
    given = vars(arguments)
    return EngineSettings(
        **{field.name: given[field.name] for field in fields(EngineSettings) if field.name in given}
    )


def _drafter(text: str) -> str:
    return text.lower() if text.lower() in ("none", MTP, SELF) else text


def _kv_cache_bits(text: str) -> int:
    return int(one_of([str(bits) for bits in KV_CACHE_BITS])(text))


def _speculation(text: str) -> str:
    parse_speculation(text.lower())
    return text.lower()
