"""Renders `optimizer.plan()` as a table."""

from __future__ import annotations

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

SHOWN_PATHS = 4
COLUMNS = (
    "Group",
    "Variables",
    "Matrix",
    "Weights",
    "Rule",
    "Depth",
    "Scale",
    "Rate",
    "Decay",
    "State",
)
_TEXT = ("Group", "Variables", "Rule", "Decay")


def _memory(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


def _rule(line: Mapping[str, Any]) -> str:
    """Names the algorithm, and what it does with a sparse gradient."""
    parts = [line["rule"]]
    if line["catch_up"]:
        parts.append("exact catch-up" if line["exact"] else "approximate catch-up")
    elif line["lazy"]:
        parts.append("lazy")
    if line["unlisted_rows"] != "update":
        parts.append(line["unlisted_rows"])
    return ", ".join(parts)


def _cells(line: Mapping[str, Any]) -> dict[str, str]:
    """Returns what the variables of one row share."""
    decay = line["weight_decay"]
    return {
        "Group": line["group"],
        "Rule": _rule(line),
        "Depth": "" if line["depth"] is None else str(line["depth"]),
        "Scale": f"{line['lr_scale']:.4g}",
        "Rate": f"{line['learning_rate']:.4g}",
        "Decay": f"{decay:g} {line['weight_decay_mode']}" if decay else "0",
    }


def _matrix(sizes: tuple[int, int, int] | None) -> str:
    if sizes is None:
        return ""
    count, inputs, outputs = sizes
    if count > 1:
        return f"{count} of {inputs}×{outputs}"
    return f"{inputs}×{outputs}"


def _row(lines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the cells for some variables.

    A long list of paths is cut short, but shows a variable of each matrix view.
    """
    first_of_view = {line["matrix"]: i for i, line in reversed(list(enumerate(lines)))}
    kept = {*range(SHOWN_PATHS - 1), len(lines) - 1, *first_of_view.values()}
    shown = (
        lines
        if len(lines) <= len(kept) + 1
        else [line for i, line in enumerate(lines) if i in kept]
    )
    paths = [line["path"] for line in shown]
    matrices = [_matrix(line["matrix"]) for line in shown]
    if len(shown) < len(lines):
        paths.append(f"... {len(lines) - len(shown)} more")
    return {
        **_cells(lines[0]),
        "Variables": "\n".join(paths),
        "Matrix": "\n".join(matrices).rstrip(),
        "Weights": f"{sum(line['weights'] for line in lines):,}",
        "State": _memory(sum(line["bytes"] for line in lines)),
    }


def _table(plan: Sequence[Mapping[str, Any]]) -> Table:
    alike: dict[tuple[str, ...], list[Mapping[str, Any]]] = defaultdict(list)
    places = {group: i for i, group in enumerate(dict.fromkeys(line["group"] for line in plan))}
    for line in sorted(plan, key=lambda line: (places[line["group"]], -(line["depth"] or 0))):
        alike[tuple(_cells(line).values())].append(line)
    rows = list(map(_row, alike.values()))
    names = [name for name in COLUMNS if any(row[name] for row in rows)]
    table = Table(show_lines=True)
    for name in names:
        table.add_column(name, justify="left" if name in _TEXT else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(row[name] for name in names))
    return table


def show(
    title: str,
    plan: Sequence[Mapping[str, Any]],
    notes: Sequence[str],
    print_fn: Callable[[str], Any],
) -> None:
    """Calls `print_fn` with the summary.

    The table has the width that it needs, since a path that is cut tells nothing.
    """
    devices: Counter[str] = Counter()
    for line in plan:
        devices.update(line["bytes_by_device"])
    totals = f"{len(plan)} variables, {sum(line['weights'] for line in plan):,} weights"
    by_device = [f"State on {device}: {_memory(size)}" for device, size in sorted(devices.items())]
    text = io.StringIO()
    console = Console(
        file=text, width=10_000, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    console.print(f"Optimizer: {title}", _table(plan), *notes, totals, *by_device, sep="\n")
    print_fn(text.getvalue().rstrip())
