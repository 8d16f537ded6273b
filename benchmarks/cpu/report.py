"""Writes tables and plots into `docs/performance.md`, each between its own pair of markers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from draftline_kernels.host import usable_cores

DOCS = Path(__file__).parents[2] / "docs"
OURS, THEIRS = "#0b7261", "#a3abb2"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def bars(name: str, panels: Mapping[str, Mapping[str, float]], highlight: str) -> str:
    """One panel of horizontal bars for each title. Returns the Markdown that shows it."""
    most = max(map(len, panels.values()))
    figure = Figure(figsize=(3.2 * len(panels) + 1.5, 0.32 * most + 0.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        colours = [OURS if label.startswith(highlight) else THEIRS for label in values]
        drawn = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(drawn, [figure_text(value) for value in values.values()], padding=3)
        axes.set(title=title, xticks=[], xmargin=0.25, ylim=(most - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    (DOCS / "plots").mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(DOCS / f"plots/{name}.svg", metadata={"Date": None})
    return f"![{'; '.join(panels)}](plots/{name}.svg)"


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def publish(section: str, *parts: str) -> None:
    text = "\n\n".join([*parts, f"Measured on {machine()}."])
    print(text, flush=True)
    page, opening, closing = DOCS / "performance.md", f"<!-- {section} -->", f"<!-- /{section} -->"
    new, count = re.subn(
        f"(?s){opening}.*{closing}", lambda _: f"{opening}\n{text}\n{closing}", page.read_text()
    )
    if count != 1:
        raise LookupError(f"{page} lacks the markers {opening} and {closing}")
    page.write_text(new)


def machine() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    present = fields.get("flags", "").split()
    flags = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if flag in present]
    kind = f"family {fields.get('cpu family', '?')}, model {fields.get('model', '?')}"
    name = fields.get("model name", "an unnamed processor")
    return f"{usable_cores()} cores of {name} ({kind}; {', '.join(flags)})"
