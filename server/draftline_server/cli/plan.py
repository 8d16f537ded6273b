"""Show the memory that the models take on each device, and how many tokens fit, from their configs alone."""

import re
from argparse import Namespace

from draftline_engine.kv_cache.state_pool import max_running_with
from draftline_server.cli.engine_flags import add_model_flags, engine_settings
from draftline_server.cli.flags import Parser

UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def add_flags(parser: Parser) -> None:
    add_model_flags(parser)
    meaning = "free on each GPU, or on the host for cpu, such as 80GiB (default: as on this machine)"
    parser.flag("--device-memory", _size, None, meaning, "SIZE")


def run(arguments: Namespace) -> None:
    from draftline_engine.startup.planning import plan

    settings = engine_settings(arguments)
    planned = plan(settings, arguments.device_memory)
    models, block_size = planned.models, settings.block_size
    held = [(settings.model, models.target.shape, models.target_backend)]
    if models.draft:
        held.append(
            (
                f"drafted by {settings.draft_model_in_use}",
                models.draft.shape,
                models.draft_backend(models.draft),
            )
        )
    for name, shape, backend in held:
        print(f"{name}: {shape.parameters:,} parameters, {backend.precision.name} on {backend.name}")
        for line in shape.quantization.summary if backend.precision.stored else ():
            print(f"  {line}")

    print(f"\n{'rank':6}{'weights':>14}{'working space':>16}{'cache, each token':>20}")
    last = settings.tensor_parallel - 1
    for ranks, needs in zip(["0", f"1-{last}" if last > 1 else "1"], planned.footprints, strict=False):
        sizes = map(_text, (needs.weights, needs.working, models.block_bytes(needs, 1) // block_size))
        print("{:6}{:>14}{:>16}{:>20}".format(ranks, *sizes))

    blocks = planned.count_blocks()
    place = "the host" if models.backend.uses_host_memory else "each GPU"
    print(f"\nWith {_text(planned.free)} free on {place}, the cache holds {blocks * block_size:,} tokens.")
    print(
        f"That is --kv-blocks {blocks}, "
        f"which takes {_text(models.cache_bytes(planned.footprints[0], blocks))} on rank 0."
    )
    if settings.kv_blocks is None and blocks == models.max_default_blocks:
        print("It is the most that the server takes by default: a higher --kv-blocks may fit.")
    longest = min(models.target.shape.context_length, blocks * block_size)
    print(f"One request may have {longest:,} tokens.")
    needs = planned.footprints[0]
    owners = ("The target", needs.state), ("The draft model", needs.draft_state)
    for (owner, size), states in zip(owners, models.state_counts(needs, blocks), strict=True):
        if states:
            print(
                f"{owner} has {states:,} recurrent states of {_text(size)} each, which that includes.\n"
                f"They serve {max_running_with(states):,} requests at once, and the rest keep prefixes: "
                "--recurrent-states changes their number."
            )
    if window := models.target.shape.window:
        sizing = models.cache_sizing
        own, full = sizing.window_blocks(blocks, window), longest // block_size
        most = (
            full * (needs.block + needs.draft_window_block)
            + min(full, sizing.blocks_for_one(window)) * needs.window_block
        )
        print(
            f"{models.target.shape.cache_layouts[-1].layers} layers keep only a window of {window:,} tokens, "
            f"and have room for {own * block_size:,} in all.\nSo that request holds at most {_text(most)}, "
            f"where full attention would take {_text(full * models.block_bytes(needs, 1))}."
        )


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt]i?b)", text.lower())
    if not match or not (size := int(float(match[1]) * UNITS[match[2]])):
        raise ValueError("must be a size above 0 with its unit, such as 80GiB or 141GB")
    return size


def _text(size: int) -> str:
    shift, unit = next((pair for pair in [(30, "GiB"), (20, "MiB")] if size >> pair[0]), (10, "KiB"))
    return f"{size / 2**shift:,.1f} {unit}"
