"""Measures draftline on this machine's CPU, and rewrites the figures in docs/performance.md."""

import argparse
from pathlib import Path

from cpu import (
    against_peers,
    bridge,
    fleet,
    four_way,
    front_ends,
    gguf_files,
    hybrid,
    modes,
    neighbours,
    quality,
    refusals,
    rows,
    scaling,
    speculation,
    structured,
)
from draftline_server.cli.prompt_set import BUILT_IN, PromptSet
from draftline_server.errors import Fatal
from host import host_time

SECTIONS = [
    "peers",
    "rows",
    "quality",
    "gguf-quality",
    "gguf-speed",
    "hybrid",
    "neighbours",
    "drafters",
    "overhead",
    "modes",
    "four-way",
    "flood",
    "disk",
    "front-ends",
    "bridge",
    "structured",
    "scaling",
    "refusals",
    "host-time",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to measure"
    )
    parser.add_argument("--prompts", type=Path, default=BUILT_IN, help="as for `draftline bench`")
    parser.add_argument(
        "--rate", type=float, help="four-way arrivals a second (default: 80%% of the baseline's)"
    )
    parser.add_argument("--baseline", type=Path, help="for the flood: the `draftline` of an earlier release")
    arguments = parser.parse_args()
    sections = {
        "peers": against_peers.run,
        "rows": lambda _: rows.run(),
        "hybrid": lambda _: hybrid.run(),
        "neighbours": lambda _: neighbours.run(),
        "drafters": speculation.run_drafters,
        "overhead": speculation.run_overhead,
        "modes": modes.run,
        "quality": quality.run,
        "gguf-quality": gguf_files.run_quality,
        "gguf-speed": gguf_files.run_speed,
        "four-way": lambda prompts: four_way.run(prompts, arguments.rate),
        "flood": lambda prompts: fleet.run_flood(prompts, arguments.baseline),
        "disk": fleet.run_disk,
        "front-ends": front_ends.run,
        "bridge": lambda _: bridge.run(),
        "structured": lambda _: structured.run(),
        "scaling": lambda _: scaling.run(),
        "refusals": lambda _: refusals.run(),
        "host-time": lambda _: host_time.run(),
    }
    try:
        prompts = PromptSet(arguments.prompts)
        for section in arguments.only:
            sections[section](prompts)
    except Fatal as error:
        parser.exit(1, f"bench: {error}\n")


if __name__ == "__main__":
    main()
