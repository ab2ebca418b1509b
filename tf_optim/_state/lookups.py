"""What is known of the model's lookups in a table that catches up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_optim.rule import Tensor


class Lookups:
    """Tells whether a table's gradient was computed from up-to-date rows."""

    def __init__(self) -> None:
        self.are_exact: bool | None = None  # None: no step has told yet
        self.sizes: set[int] = set()  # the numbers of ids that traced lookups have had
        self._ids = 0.0  # looked up since the last step, on all replicas
        self._calls = 0  # that have looked them up
        self._has_other_reads = False

    def add(self, count: int | None) -> None:
        """Counts the ids of a lookup that saw up-to-date rows. None: the trace does not know."""
        self._ids += math.inf if count is None else count
        self._calls += 1

    def note_step(self, gradients: Sequence[Tensor | tf.IndexedSlices]) -> None:
        """Compares the lookups with each replica's gradient.

        A gradient with more ids, or from more reads, shows that the table was also read in another
        way.
        """
        looked_up = self._ids
        calls = self._calls
        self._ids = 0.0
        self._calls = 0
        if not isinstance(gradients[0], tf.IndexedSlices):  # all rows are updated, so none lags
            self.are_exact = True
            return
        counts = [gradient.indices.shape[0] for gradient in gradients]
        if 0 < looked_up < math.inf:
            self._has_other_reads = None in counts or sum(counts) > looked_up
        elif looked_up:
            self._has_other_reads = sum(_reads(gradient.indices) for gradient in gradients) > calls
        self.are_exact = looked_up > 0 and not self._has_other_reads


def _reads(ids: Tensor) -> int:
    """Returns how many gathers a traced gradient's ids come from. A tape joins theirs."""
    if not tf.is_symbolic_tensor(ids):
        return 1
    if ids.op.type == "ConcatV2":
        return sum(map(_reads, ids.op.inputs[:-1]))
    if ids.op.type in ("Cast", "Identity", "EnsureShape"):
        return _reads(ids.op.inputs[0])
    return 1
