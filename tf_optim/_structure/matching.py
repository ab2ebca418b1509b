"""Recognizes saved variables in a rebuilt model.

A path alone will not do. It may repeat, it gains or loses its leading parts depending on how the model was
built, and automatic layer names change (`dense` becomes `dense_7`) while keeping their order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import keras

from tf_optim._structure.identity import Identity

Pairs = dict[int, int]
Parts = list[tuple[str, int]]


def _automatic_stems() -> set[str]:
    """Keras names a layer after its class. Here without underscores, which its versions place differently."""
    classes, stems = [keras.Layer], {"variable"}
    for cls in classes:
        classes += cls.__subclasses__()
        stems.add(cls.__name__.lower().replace("_", ""))
    return stems


def _parts(path: str, automatic: set[str]) -> Parts:
    """From the last part to the first, each as its stem and its automatic number."""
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
    """Pairs run from an index of `current` to one of `saved`; `now` and `then` are lists of those."""

    def __init__(self, saved: Sequence[Identity], current: Sequence[Identity]) -> None:
        self.saved, self.current, automatic = saved, current, _automatic_stems()
        self.parts = {x.path: _parts(x.path, automatic) for x in (*saved, *current)}
        around = [{stem for x in side for stem, _ in self.parts[x.path][2:3]} for side in (saved, current)]
        self.landmarks = {stem for stem in around[0] & around[1] if stem.lower().replace("_", "") not in automatic}

    def _unique(
        self, now: list[int], then: list[int], key: Callable[[Identity], Hashable], by_path: bool = False
    ) -> Pairs:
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
        return self._unique(now, then, lambda x: tuple(x.path.split("/")[-2:]), by_path=True)

    def by_layer(self, now: list[int], then: list[int]) -> Pairs:
        """A layer that was built in one model and saved in another has other leading parts after a reload."""
        return self._unique(now, then, lambda x: (*x.path.split("/")[-2:], x.shape, x.dtype))

    def by_weights(self, now: list[int], then: list[int]) -> Pairs:
        return self._unique(now, then, lambda x: x.fingerprint and (x.fingerprint, x.shape, x.dtype))

    def by_order(self, now: list[int], then: list[int]) -> Pairs:
        """Sorts both sides by as many enclosing layers as they agree on, and then by the layer itself."""
        sides = [
            {i: self.parts[identities[i].path] for i in indices}
            for identities, indices in ((self.current, now), (self.saved, then))
        ]
        depth = min(len(parts) for side in sides for parts in side.values())
        while depth > 1 and len({tuple(sorted(_stems(p, depth) for p in side.values())) for side in sides}) > 1:
            depth -= 1
        ordered = ([i for i, _ in sorted(side.items(), key=lambda x: x[1][:depth][::-1])] for side in sides)
        return dict(zip(*ordered, strict=True))

    def kind(self, identity: Identity) -> Hashable:
        """Its own and its layer's stem, and the next one out if that is a given name that both sides have."""
        parts = self.parts[identity.path]
        around = parts[2][0] if len(parts) > 2 and parts[2][0] in self.landmarks else None
        return _stems(parts, 2), around, identity.shape, identity.dtype

    def within_kind(self, now: list[int], then: list[int], renamed: bool) -> Pairs:
        named, weighed = max(self.by_path(now, then), self.by_layer(now, then), key=len), self.by_weights(now, then)
        fewer = min(len(now), len(then))
        if len(weighed) == fewer:
            return weighed
        if len(named) == len(now) == len(then):
            return named
        if len(now) == len(then):
            candidates = [self.by_order(now, then)]
        else:
            # Frozen variables are left out of a rebuilt optimizer, so the trainable ones may be all that came.
            active = [j for j in then if self.saved[j].trainable]
            candidates = [self.by_order(now, active)] if len(active) == len(now) else []
            candidates += [named] if len(named) == fewer and not renamed else []
        candidates = [c for c in candidates if all(c.get(i) == j for i, j in weighed.items())]
        if candidates and all(candidate == candidates[0] for candidate in candidates):
            return candidates[0]
        if weighed and all(named.get(i) == j for i, j in weighed.items()):
            return named
        raise ValueError(
            f"The match for {self.current[now[0]]} is ambiguous: it could be any of the saved "
            f"{[self.saved[j].path for j in then[:4]]}, as automatic names change from one model to the next. "
            "Give the layers names, or freeze the same layers as when the state was saved."
        )


def match(saved: Sequence[Identity], current: Sequence[Identity]) -> Pairs:
    """For each index of `current` that has one, its index in `saved`. Raises where that would be a guess.

    Either side may have variables that the other lacks, since layers get frozen and unfrozen.
    """
    matcher = _Matcher(saved, current)
    then = _index((j, matcher.kind(x)) for j, x in enumerate(saved))
    kinds = [(now, then[kind]) for kind, now in _index((i, matcher.kind(x)) for i, x in enumerate(current)).items()]
    kinds = [(now, old) for now, old in kinds if old]
    renamed = any(len(now) == len(old) == 1 and not matcher.by_layer(now, old) for now, old in kinds)
    pairs: Pairs = {}
    for now, old in kinds:
        pairs.update(matcher.within_kind(now, old, renamed))

    def unpaired() -> tuple[list[int], list[int]]:
        taken = set(pairs.values())
        return [i for i in range(len(current)) if i not in pairs], [j for j in range(len(saved)) if j not in taken]

    pairs.update(matcher.by_weights(*unpaired()))  # layers that were given other names
    pairs.update(matcher.by_layer(*unpaired()))
    if misfits := matcher.by_path(*unpaired()):
        i, j = next(iter(misfits.items()))
        raise ValueError(f"The variable {current[i]} does not match the saved {saved[j]}.")
    return pairs
