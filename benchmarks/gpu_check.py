"""Checks the triton backend on a GPU, measures it and tunes it, with no network. Each part fits ten minutes.

Each stage is a process of its own, since a fault on the device spoils every later call in a process.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PART_LIMIT_SECONDS = 570

PARTS = {
    "tests": ["kernels", "families"],
    "checks": ["graphs", "same-tokens", "experts", "windows", "hybrid"],
    "figures": ["attention", "steps", "precisions", "batches"],
    "tune": ["tune-products", "tune-attention"],
}
STAGES = [stage for stages in PARTS.values() for stage in stages]


def run_stage(stage: str, rehearse: bool) -> int:
    from gpu import attention, checks, interpreter, models, steps, suites, tune

    if stage in suites.FILES:
        return suites.run_side_by_side(stage, rehearse)
    if rehearse:
        interpreter.adjust_interpreter()
    work, scales = {
        "graphs": (checks.graphs_equal_eager_launches, models.DENSE),
        "same-tokens": (checks.deterministic_tokens_never_change, models.DENSE),
        "experts": (checks.a_row_is_the_same_in_a_graph_and_out, models.EXPERTS),
        "windows": (checks.a_row_is_the_same_in_a_graph_and_out, models.WINDOWS),
        "hybrid": (checks.deterministic_tokens_never_change, models.HYBRID),
        "attention": (attention.report, models.DENSE),
        "steps": (steps.report_steps, models.DENSE),
        "precisions": (steps.report_precisions, models.DENSE),
        "batches": (steps.report_batches, models.DENSE),
        "tune-products": (tune.products, models.DENSE),
        "tune-attention": (tune.attention, models.DENSE),
    }[stage]
    work(scales.rehearsed if rehearse else scales.real)
    return 0


def run_apart(stages: list[str], flags: list[str]) -> dict[str, str]:
    """How each stage ended. One that hangs leaves the later ones half of their share of the time."""
    deadline, outcomes = time.monotonic() + PART_LIMIT_SECONDS, {}
    for index, stage in enumerate(stages):
        print(f"\n== {stage}", flush=True)
        start, later = time.monotonic(), len(stages) - 1 - index
        command = [sys.executable, "-u", __file__, "--inside", stage, *flags]
        try:
            limit = deadline - start - later * PART_LIMIT_SECONDS / len(stages) / 2
            code = subprocess.run(command, cwd=ROOT, timeout=limit).returncode
            outcomes[stage] = f"FAILED with status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            outcomes[stage] = "FAILED by running out of time"
        print(f"({time.monotonic() - start:.0f} s)", flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*PARTS, *STAGES],
        default=["tests", "checks", "figures"],
        help="the parts or stages to run (default: all but tune)",
    )
    parser.add_argument("--rehearse", action="store_true", help="run at tiny sizes, in the interpreter")
    parser.add_argument("--inside", choices=STAGES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1" if arguments.rehearse else "0"}
    if arguments.inside:
        return run_stage(arguments.inside, arguments.rehearse)

    from draftline_kernels import BackendError, create_backend

    try:
        print(create_backend("triton").description)
    except BackendError as error:
        sys.exit(f"gpu-check: {str(error).partition(':')[0]}: run it on a GPU, or pass --rehearse")
    if arguments.rehearse:
        print("This is a rehearsal: the figures say nothing about a GPU.")
    outcomes = {}
    for part, stages in PARTS.items():
        chosen = [stage for stage in stages if {part, stage} & {*arguments.only}]
        outcomes |= run_apart(chosen, ["--rehearse"] * arguments.rehearse)
    print("", *(f"{stage:16} {outcome}" for stage, outcome in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
