"""Follows a step's backward passes, to tell an accumulation how the gradients that it gets are
weighed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim._keras.autodiff import Recorder, current_graph, is_at_hand, with_gradients
from tf_optim._keras.patching import Method
from tf_optim._keras.terms import Term
from tf_optim._runtime.weighting import LossTerms
from tf_optim._structure.variables import is_variable, key, storage
from tf_optim.rule import Tensor


class WeighedTerm(NamedTuple):
    term: Term
    factor: Tensor  # with which its gradient enters that of the loss
    count: Tensor  # of all replicas


class Substitute(NamedTuple):
    """A value that stands in a loss for Σ factor·x, whose gradient it has."""

    value: Tensor
    pairs: Sequence[tuple[Tensor, Any]]  # of x and factor


class Seeds(NamedTuple):
    """Has a backward pass take the gradient of Σ factor·x in place of its target's."""

    pairs: Sequence[tuple[Tensor, Any]]  # of x and factor
    terms: Sequence[WeighedTerm] = ()  # which these weigh


class Differentiated(NamedTuple):
    """A loss whose gradient has been taken."""

    pairs: Sequence[tuple[Tensor, Any]]  # the loss is Σ factor·x
    terms: list[WeighedTerm]
    substitutes: list[tuple[Tensor, Substitute]]  # each with the target's derivative by it

    def share_of_loss(self) -> Tensor:
        """Returns in float64 the value that goes with this replica's gradient."""
        loss = _total(self.pairs)
        for slope, (value, pairs) in self.substitutes:
            loss += tf.cast(slope, tf.float64) * _total([*pairs, (value, -1.0)])
        return loss


def _total(pairs: Sequence[tuple[Tensor, Any]]) -> Tensor:
    """Returns Σ factor·x in float64. A factor of 0 removes the NaN that is the mean of nothing."""
    products = [
        tf.math.multiply_no_nan(tf.cast(x, tf.float64), tf.cast(factor, tf.float64))
        for x, factor in pairs
    ]
    return tf.add_n(list(map(tf.reduce_sum, products)))


class _Pass(NamedTuple):
    gradients: list[Any]
    terms: LossTerms
    graph: tf.Graph | None


def _can_see(graph: tf.Graph | None) -> bool:
    """Returns whether the caller can use tensors of `graph`, which it can inside a branch of that
    graph.
    """
    inner = current_graph()
    while inner is not graph and inner is not None:
        inner = getattr(inner, "outer_graph", None)
    return inner is graph


class BackwardPasses:
    """One replica's calls of `GradientTape.gradient` in one step.

    A GAN makes several, for several losses.
    """

    def __init__(self, recorder: Recorder, accumulates: bool) -> None:
        self._recorder = recorder
        self._accumulates = accumulates
        self._passes: list[_Pass] = []
        self._reached: list[WeighedTerm] = []  # by the pass that is under way
        self._substitutes: list[tuple[Tensor, Substitute]] = []  # likewise
        self._graph: tf.Graph | None = None  # of that pass
        self._losses: list[tuple[list[Any], Differentiated]] = []  # with their variables' gradients
        self.weighed: list[Tensor] = []  # what `substituted` has returned

    def substituted(self, substitute: Substitute, terms: Sequence[WeighedTerm] = ()) -> Tensor:
        """Returns the substitute's value with its gradient, and notes when a pass reaches it.

        `terms` are those of the loss that it stands for.
        """
        graph = current_graph()

        def report(upstream: Tensor) -> None:
            if graph is self._graph:
                # The loss scale, and whatever else the step multiplies by.
                scale = tf.reduce_mean(upstream)
                # A backward pass meets the losses last to first, and the first must lead.
                self._reached[:0] = [
                    x._replace(factor=x.factor * tf.cast(scale, x.factor.dtype)) for x in terms
                ]
                self._substitutes.append((scale, substitute))

        # To the recorder, a weighed loss is an input of the arithmetic that follows.
        self._recorder.stop()
        loss = with_gradients(*substitute, report)
        self._recorder.start()
        self._recorder.watch(loss)
        self.weighed.append(loss)
        return loss

    def slopes_of_weighed(self, loss: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns the weighed losses that `loss` is computed from, each with its derivative."""
        weighed = list(filter(is_at_hand, self.weighed))
        slopes = self._recorder.partial_derivatives(loss, weighed) if weighed else []
        return [(x, slope) for x, slope in zip(weighed, slopes, strict=True) if slope is not None]

    def gradient(
        self,
        find_seeds: Callable[[Any, Sequence[Any]], Seeds | None],
        method: Method,
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Wraps `GradientTape.gradient`. `find_seeds` gets the target and the variables."""
        variables = [source for source in tf.nest.flatten(sources) if is_variable(source)]
        seeds = None
        if variables and output_gradients is None:
            seeds = find_seeds(target, list(map(storage, variables)))
        if seeds:
            target = [x for x, _ in seeds.pairs]
            output_gradients = [
                tf.cast(factor, x.dtype) * tf.ones_like(x) for x, factor in seeds.pairs
            ]
        else:
            seeds = Seeds([(x, 1.0) for x in tf.nest.flatten(target)])

        self._reached = list(seeds.terms)
        self._substitutes = []
        self._graph = current_graph()
        if self._recorder.has_outdated_tapes:
            gradients = self._from_graph(target, sources, output_gradients, *args, **kwargs)
        else:
            gradients = method(tape, target, sources, output_gradients, *args, **kwargs)
        if variables:
            loss = Differentiated(seeds.pairs, list(self._reached), list(self._substitutes))
            self._losses.append((tf.nest.flatten(gradients), loss))
        if self._reached:
            self._recorder.stop()
            self._passes.append(
                _Pass(tf.nest.flatten(gradients), self._by_family(variables), current_graph())
            )
        return gradients

    def _from_graph(
        self, target: Any, sources: Any, output_gradients: Any, unconnected_gradients: Any = "none"
    ) -> Any:
        """Returns what `GradientTape.gradient` would, without the tape."""
        gradients = self._recorder.from_graph(
            tf.nest.flatten(target),
            [storage(x) if is_variable(x) else x for x in tf.nest.flatten(sources)],
            grad_ys=None if output_gradients is None else tf.nest.flatten(output_gradients),
            unconnected_gradients=unconnected_gradients,
        )
        return tf.nest.pack_sequence_as(sources, gradients)

    def _by_family(self, variables: Sequence[Any]) -> LossTerms:
        """Returns the terms that the pass has reached.

        Terms of one family share an accumulator. Each further family takes a backward pass of its
        own.
        """
        families: dict[Hashable, list[WeighedTerm]] = {}
        for weighed in self._reached:
            families.setdefault(weighed.term.family, []).append(weighed)
        first, *others = families.values()
        if not self._accumulates or not variables:
            others = []
        further = []
        for terms in others:
            values = [weighed.term.value for weighed in terms]
            factors = [tf.cast(weighed.factor, weighed.term.value.dtype) for weighed in terms]
            gradients = self._recorder.gradients(values, list(map(storage, variables)), factors)
            further.append(
                {key(v): g for v, g in zip(variables, gradients, strict=True) if g is not None}
            )
        return LossTerms([terms[0].count for terms in (first, *others)], further)

    def accept(self, gradient: Any, instead_of: Any) -> None:
        """Lets a gradient stand for one that a backward pass has given."""
        for backward_pass in self._passes:
            if any(g is instead_of for g in backward_pass.gradients):
                backward_pass.gradients.append(gradient)

    def loss_for(self, gradients: Sequence[Any]) -> Differentiated | None:
        """Returns the loss that any of these gradients comes from, or else the last."""
        given = {id(g) for g in gradients if g is not None}
        for found, loss in self._losses[::-1]:
            if given & set(map(id, found)):
                return loss
        return self._losses[-1][1] if self._losses else None

    def terms_for(self, gradients: Sequence[Any]) -> LossTerms | None:
        """Returns how the gradients that an optimizer has been given are weighed, if that
        is known.
        """
        passes = [backward_pass for backward_pass in self._passes if _can_see(backward_pass.graph)]
        for backward_pass in passes[::-1]:
            if {id(g) for g in gradients if g is not None} <= set(map(id, backward_pass.gradients)):
                return backward_pass.terms
        # The step has changed them, as by clipping, so no part can be taken out of them again.
        return LossTerms(passes[-1].terms.weights[:1], []) if passes else None
