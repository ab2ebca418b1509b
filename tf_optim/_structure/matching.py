"""Recognizes saved variables in a rebuilt model.

A path alone will not do. It may repeat, it gains or loses its leading parts depending on how the
model was built, and automatic layer names change (`dense` becomes `dense_7`) while keeping their
order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from tf_optim._keras_versions import imported_versions
from tf_optim._structure.identity import Identity

Pairs = dict[int, int]
Parts = list[tuple[str, int]]


class OtherRowsError(ValueError):
    """A variable was saved with another number of rows."""


def differ_in_rows(a: Sequence[int], b: Sequence[int]) -> bool:
    """Returns whether two shapes of a table differ in their first axis, and in no other."""
    return len(a) == len(b) > 1 and a[0] != b[0] and tuple(a[1:]) == tuple(b[1:])


def _automatic_stems() -> set[str]:
    """Returns the names that Keras gives layers by itself, without underscores, which its versions
    place differently.
    """
    classes = [package.layers.Layer for package in imported_versions()]
    stems = {"variable"}
    for cls in classes:
        classes += cls.__subclasses__()
        stems.add(cls.__name__.lower().replace("_", ""))
    return stems


def _parts(path: str, automatic: set[str]) -> Parts:
    """Returns a path's parts from the last to the first, each as its stem and its
    automatic number.
    """
    parts = []
    for part in reversed(path.split("/")):
        stem, _, number = part.rpartition("_")
        numbered = number.isdecimal() and stem.lower().replace("_", "") in automatic
        parts.append((stem, int(number)) if numbered else (part, 0))
    return parts


def _stems(parts: Parts, depth: int) -> tuple[str, ...]:
    return tuple(stem for stem, _ in parts[:depth])


def _same_path(a: str, b: str) -> bool:
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")


def _index(keys: Iterable[tuple[int, Hashable]]) -> dict[Hashable, list[int]]:
    index: dict[Hashable, list[int]] = defaultdict(list)
    for i, key in keys:
        index[key].append(i)
    return index


class _Matcher:
    """The ways to pair variables.

    Each takes `now` and `then`, which are indices of `current` and of `saved`, and returns pairs of
    those.
    """

    def __init__(self, saved: Sequence[Identity], current: Sequence[Identity]) -> None:
        self.saved = saved
        self.current = current
        automatic = _automatic_stems()
        self.parts = {
            identity.path: _parts(identity.path, automatic) for identity in (*saved, *current)
        }

        # The names that the user gave to layers around a variable's layer, and that both sides
        # have.
        on_both_sides = self._enclosing_stems(saved) & self._enclosing_stems(current)
        self.landmarks = {
            stem for stem in on_both_sides if stem.lower().replace("_", "") not in automatic
        }

    def _enclosing_stems(self, identities: Sequence[Identity]) -> set[str]:
        paths = [self.parts[identity.path] for identity in identities]
        return {parts[2][0] for parts in paths if len(parts) > 2}

    def _unique(
        self,
        now: list[int],
        then: list[int],
        key: Callable[[Identity], Hashable],
        by_path: bool = False,
    ) -> Pairs:
        """Pairs the variables that have an equal `key`, where only one on each side has it."""
        index = _index((j, key(self.saved[j])) for j in then)
        pairs = {}
        for i in now:
            found = index.get(key(self.current[i]), [])
            if by_path:
                path = self.current[i].path
                exact = [j for j in found if self.saved[j].path == path]
                found = exact or [j for j in found if _same_path(self.saved[j].path, path)]
            if len(found) == 1 and key(self.current[i]) is not None:
                pairs[i] = found[0]
        takers = _index(pairs.items())
        return {i: j for i, j in pairs.items() if len(takers[j]) == 1}

    def by_path(self, now: list[int], then: list[int]) -> Pairs:
        """Pairs variables whose paths are equal, or of which one ends with the other."""
        return self._unique(now, then, lambda x: tuple(x.path.split("/")[-2:]), by_path=True)

    def by_layer(self, now: list[int], then: list[int]) -> Pairs:
        """Pairs variables by their own and their layer's name, and their shape and type.

        A layer that was built in one model and saved in another has other leading parts after a
        reload.
        """
        return self._unique(now, then, lambda x: (*x.path.split("/")[-2:], x.shape, x.dtype))

    def by_weights(self, now: list[int], then: list[int]) -> Pairs:
        """Pairs variables by their fingerprints, which tell if the weights have been loaded
        already.
        """
        return self._unique(
            now, then, lambda x: x.fingerprint and (x.fingerprint, x.shape, x.dtype)
        )

    def by_order(self, now: list[int], then: list[int]) -> Pairs:
        """Pairs variables by their automatic numbers, in as many enclosing layers as both sides
        agree on.
        """
        current = {i: self.parts[self.current[i].path] for i in now}
        saved = {j: self.parts[self.saved[j].path] for j in then}

        def all_stems(side: dict[int, Parts], depth: int) -> list[tuple[str, ...]]:
            return sorted(_stems(parts, depth) for parts in side.values())

        depth = min(map(len, [*current.values(), *saved.values()]))
        while depth > 1 and all_stems(current, depth) != all_stems(saved, depth):
            depth -= 1

        def ordered(side: dict[int, Parts]) -> list[int]:
            return sorted(side, key=lambda index: side[index][:depth][::-1])

        return dict(zip(ordered(current), ordered(saved), strict=True))

    def kind(self, identity: Identity) -> Hashable:
        """Returns what a variable shares with all that it could be mistaken for.

        That is its shape and type, its own and its layer's stem, and the next stem out if that is a
        given name that both sides have.
        """
        parts = self.parts[identity.path]
        around = parts[2][0] if len(parts) > 2 and parts[2][0] in self.landmarks else None
        return _stems(parts, 2), around, identity.shape, identity.dtype

    def within_kind(self, now: list[int], then: list[int], renamed: bool) -> Pairs:
        """Pairs the variables of one kind, or raises if that would be a guess.

        `renamed` says that automatic names have changed elsewhere, so equal ones prove nothing.
        """
        by_name = max(self.by_path(now, then), self.by_layer(now, then), key=len)
        by_weights = self.by_weights(now, then)
        fewer = min(len(now), len(then))
        if len(by_weights) == fewer:
            return by_weights
        if len(by_name) == len(now) == len(then):
            return by_name

        # Neither tells all. Take a pairing that the weights bear out, and that no other
        # contradicts.
        candidates = []
        if len(now) == len(then):
            candidates.append(self.by_order(now, then))
        else:
            # Frozen variables are left out of a rebuilt optimizer, so the trainable ones may be all
            # that came.
            trainable = [j for j in then if self.saved[j].trainable]
            if len(trainable) == len(now):
                candidates.append(self.by_order(now, trainable))
            if len(by_name) == fewer and not renamed:
                candidates.append(by_name)
        candidates = [pairs for pairs in candidates if by_weights.items() <= pairs.items()]
        if candidates and all(pairs == candidates[0] for pairs in candidates):
            return candidates[0]
        if by_weights and by_weights.items() <= by_name.items():
            return by_name

        raise ValueError(
            f"The match for {self.current[now[0]]} is ambiguous: it could be any of the saved "
            f"{[self.saved[j].path for j in then[:4]]}, as automatic names change from one model "
            "to the next. Give the layers names, or freeze the same layers as when the state was "
            "saved."
        )


def match(saved: Sequence[Identity], current: Sequence[Identity]) -> Pairs:
    """Returns a dict from indices of `current` to those of the same variables in `saved`.

    Either side may have variables that the other lacks, since layers get frozen and unfrozen. It
    raises where a match would be a guess.
    """
    matcher = _Matcher(saved, current)

    # First pair the variables of each kind that both sides have.
    saved_by_kind = _index(enumerate(map(matcher.kind, saved)))
    current_by_kind = _index(enumerate(map(matcher.kind, current)))
    kinds = [
        (now, saved_by_kind[kind]) for kind, now in current_by_kind.items() if kind in saved_by_kind
    ]
    renamed = any(
        len(now) == len(then) == 1 and not matcher.by_layer(now, then) for now, then in kinds
    )
    pairs: Pairs = {}
    for now, then in kinds:
        pairs.update(matcher.within_kind(now, then, renamed))

    def unpaired() -> tuple[list[int], list[int]]:
        taken = set(pairs.values())
        now = [i for i in range(len(current)) if i not in pairs]
        then = [j for j in range(len(saved)) if j not in taken]
        return now, then

    # Then those whose layers were given other names, or have moved.
    pairs.update(matcher.by_weights(*unpaired()))
    pairs.update(matcher.by_layer(*unpaired()))

    # What still has the same path has another shape or type.
    for i, j in matcher.by_path(*unpaired()).items():
        error = OtherRowsError if differ_in_rows(current[i].shape, saved[j].shape) else ValueError
        raise error(f"The variable {current[i]} does not match the saved {saved[j]}.")
    return pairs
