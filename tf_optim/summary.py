"""Renders `optimizer.plan()` as a table."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

SHOWN_PATHS = 4


def _memory(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


def _grid(rows: Sequence[Sequence[str]], breaks: set[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = "-+-".join("-" * width for width in widths)
    lines = []
    for index, row in enumerate(rows):
        lines += [rule] * (index in breaks)
        lines.append(" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return [*lines, rule]


def render(title: str, plan: Sequence[dict[str, Any]]) -> str:
    """One row for the variables of a group that share their rule, rate and decay."""
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for line in plan:
        keys = ("group", "rule", "lazy", "learning_rate", "weight_decay", "weight_decay_mode")
        alike[tuple(line[key] for key in keys)].append(line)
    order = list(dict.fromkeys(line["group"] for line in plan))
    rows, breaks = [["Group", "Variables", "Weights", "Rule", "Rate", "Decay", "State"]], set()
    for (group, rule, lazy, rate, decay, mode), lines in sorted(alike.items(), key=lambda x: order.index(x[0][0])):
        paths = [line["path"] for line in lines]
        if len(paths) > SHOWN_PATHS + 1:
            paths = [*paths[: SHOWN_PATHS - 1], f"... {len(paths) - SHOWN_PATHS} more", paths[-1]]
        breaks.add(len(rows))
        weights, state = (sum(line[key] for line in lines) for key in ("weights", "bytes"))
        decay = f"{decay:g} {mode}" if decay else "0"
        rows.append([group, paths[0], f"{weights:,}", rule + ", lazy" * lazy, f"{rate:.4g}", decay, _memory(state)])
        rows += [["", path, "", "", "", "", ""] for path in paths[1:]]
    devices: Counter[str] = Counter()
    for line in plan:
        devices.update(line["bytes_by_device"])
    totals = f"{len(plan)} variables, {sum(line['weights'] for line in plan):,} weights"
    by_device = [f"State on {device}: {_memory(size)}" for device, size in sorted(devices.items())]
    return "\n".join([f"Optimizer: {title}", *_grid(rows, breaks), totals, *by_device])
