"""Decides which replica holds which piece of the state (ZeRO stage 1)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .recipe import Recipe

# A tensor is split when it is more than this share of what one replica should hold. Whole tensors are
# dealt out largest first, so no replica exceeds its due by more than the same share.
DOMINANT = 0.2


class Home(NamedTuple):
    """Where a piece of one variable's state lives."""

    owner: int | None = None  # a replica; None: every replica has a copy
    span: tuple[int, int] | None = None  # rows; None: all


def piece_bytes(recipe: Recipe, home: Home) -> int:
    if home.span is None:
        return sum(slot.bytes for slot in recipe.slots)
    rows = home.span[1] - home.span[0]
    return sum(slot.bytes // recipe.shape[0] * rows if slot.per_row else slot.bytes for slot in recipe.slots)


def distribute(recipes: Sequence[Recipe], loads: Sequence[int]) -> list[list[Home]]:
    """Homes for the state of new variables, given the bytes that each replica holds already."""
    loads, count = list(loads), len(loads)
    sizes = [piece_bytes(recipe, Home()) for recipe in recipes]
    due = (sum(sizes) + sum(loads)) / count
    homes = [[Home()] for _ in recipes]  # a variable without state is updated everywhere
    for index in sorted(range(len(recipes)), key=lambda i: -sizes[i]):
        recipe = recipes[index]
        if not sizes[index]:
            continue
        if sizes[index] > DOMINANT * due and recipe.rowwise and recipe.shape[0] >= count:
            edges = [recipe.shape[0] * i // count for i in range(count + 1)]
            homes[index] = [Home(i, (edges[i], edges[i + 1])) for i in range(count)]
        else:
            homes[index] = [Home(loads.index(min(loads)))]
        for home in homes[index]:
            assert home.owner is not None
            loads[home.owner] += piece_bytes(recipe, home)
    return homes
