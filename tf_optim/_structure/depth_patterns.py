"""Tells which blocks in a row count as one depth for layer decay.

The depths are those of timm's `group_matcher`s, found by structure instead of by name. Each matcher
gets the roles of the blocks before a place and from it on, and returns how many it takes, or 0.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence


class Role(enum.Enum):
    """What a block is."""

    SPATIAL = enum.auto()  # a convolution, as are the next two
    POINTWISE = enum.auto()
    DEPTHWISE = enum.auto()
    PLAIN = enum.auto()  # another layer that holds no layers
    COMPOSITE = enum.auto()  # a layer that holds layers
    RESIDUAL = enum.auto()
    GATE = enum.auto()  # a multiplicative one, as in squeeze-and-excitation
    ATTENTION = enum.auto()
    RESIDUAL_ATTENTION = enum.auto()
    TRANSFORMER = enum.auto()  # a whole block of one
    HEAD = enum.auto()


CONVOLUTIONS = (Role.SPATIAL, Role.POINTWISE, Role.DEPTHWISE)
_ATTENTIONS = (Role.ATTENTION, Role.RESIDUAL_ATTENTION)

Roles = Sequence[Role]


def depth_lengths(roles: Roles) -> list[int]:
    """Divides a chain of blocks into depths, and returns the number of blocks in each."""
    lengths = []
    start = 0
    while start < len(roles):
        before = roles[:start]
        rest = roles[start:]
        length = 1
        if rest[0] is not Role.HEAD:
            matches = (matcher(before, rest) for matcher in _MATCHERS)
            length = next(filter(None, matches), 1)
            length += _appendage(rest[length:])
        lengths.append(length)
        start += length
    return lengths


def _first_prefix(roles: Roles, *options: Roles) -> int:
    """Returns the length of the first option that `roles` begins with, or 0."""
    for option in options:
        if list(roles[: len(option)]) == list(option):
            return len(option)
    return 0


def _is_one_of(roles: Roles, index: int, *wanted: Role) -> bool:
    return index < len(roles) and roles[index] in wanted


def _transformer_block(before: Roles, rest: Roles) -> int:
    """Matches one or two attention layers, and the feed-forward part after them."""
    if rest[0] not in _ATTENTIONS:
        return 0
    attentions = 2 if _is_one_of(rest, 1, *_ATTENTIONS) else 1
    if _is_one_of(rest, attentions, Role.RESIDUAL):
        return attentions + 1
    return _first_prefix(
        rest, [Role.ATTENTION, Role.PLAIN, Role.PLAIN], [Role.ATTENTION, Role.COMPOSITE]
    )


def _inverted_bottleneck(before: Roles, rest: Roles) -> int:
    """Matches one without a shortcut, or a separable convolution, which lacks the expansion."""
    opening = _first_prefix(rest, [Role.POINTWISE, Role.DEPTHWISE], [Role.DEPTHWISE])
    if not opening:
        return 0
    projection = _first_prefix(
        rest[opening:],
        [Role.GATE, Role.POINTWISE],
        [Role.RESIDUAL, Role.POINTWISE],
        [Role.POINTWISE],
    )
    return opening + projection


def _fused_inverted_bottleneck(before: Roles, rest: Roles) -> int:
    """Matches one without a shortcut, unless its last layer is the next block's expansion."""
    if _is_one_of(rest, 2, Role.DEPTHWISE):
        return 0
    return _first_prefix(rest, [Role.SPATIAL, Role.POINTWISE])


def _transition(before: Roles, rest: Roles) -> int:
    """Matches a convolution between two stages, with the first block of the later one."""
    if not before or before[-1] is not Role.RESIDUAL:
        return 0
    return _first_prefix(rest, [Role.SPATIAL, Role.RESIDUAL], [Role.POINTWISE, Role.RESIDUAL])


def _deep_stem(before: Roles, rest: Roles) -> int:
    """Matches the two or three convolutions before a network's first block."""
    length = _first_prefix(rest, [Role.SPATIAL] * 3, [Role.SPATIAL] * 2)
    if not before and _is_one_of(
        rest, length, Role.RESIDUAL, Role.RESIDUAL_ATTENTION, Role.TRANSFORMER
    ):
        return length
    return 0


_MATCHERS = (
    _transformer_block,
    _inverted_bottleneck,
    _fused_inverted_bottleneck,
    _transition,
    _deep_stem,
)


def _appendage(rest: Roles) -> int:
    """Returns how many blocks join the depth before them: a gate, and the last expansion before the
    classifier.
    """
    length = _first_prefix(rest, [Role.GATE])
    is_last = length + 1 == len(rest) or _is_one_of(rest, length + 1, Role.PLAIN, Role.HEAD)
    if _is_one_of(rest, length, Role.POINTWISE) and is_last:
        length += 1
    return length
