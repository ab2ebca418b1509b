"""Weighs one replica's loss on one micro-batch, so that all of them add up to the whole batch's.

Keras gives every replica and micro-batch the same weight. That is right only if the loss is a mean,
and each has the same number of examples or of unmasked tokens. Here each term of a loss gets the
share that its own count gives it. A weighed loss has the value of all replicas' batches together,
and the gradient of this replica's share.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim._keras.autodiff import Recorder, current_graph
from tf_optim._keras.backward import BackwardPasses, Seeds, Substitute, WeighedTerm
from tf_optim._keras.inlining import call_inlined
from tf_optim._keras.listener import Listener, current_listener
from tf_optim._keras.patching import Method, overrides
from tf_optim._keras.remainder import Reading, Remainders
from tf_optim._keras.terms import EXAMPLES, SUMS, Batch, Term, as_count, of_average_loss
from tf_optim._keras_versions import keras_of
from tf_optim._structure.layers import all_layers
from tf_optim.rule import Tensor


class Share(NamedTuple):
    """A term's place among the replicas."""

    factor: Tensor  # for this replica's gradient
    count: Tensor  # of all replicas
    value: Tensor  # for the whole batch


def _is_float_scalar(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype.is_floating and x.shape.rank == 0


@contextlib.contextmanager
def _keeping_added_losses(model: keras.Model) -> Iterator[None]:
    """Puts back the losses that layers have added.

    During an exchange the next replica calls the model, which replaces them. Keras 2 keeps them by
    thread, so it needs none of this.
    """
    layers = [layer for layer in all_layers(model) if isinstance(layer, keras.Layer)]
    kept = [list(layer._losses) for layer in layers]
    yield
    for layer, losses in zip(layers, kept, strict=True):
        layer._losses.clear()
        layer._losses.extend(losses)


class Weigher:
    """Weighs the losses of one replica in one step. Its methods wrap those that compute a loss."""

    listener_class = Listener
    weighs_remainders = True

    def __init__(
        self, model: keras.Model, step_name: str, data: Any, copies: int, sizes: Collection[int]
    ) -> None:
        """Starts a step.

        `copies` replicas have the same batch, and `sizes` are the optimizers' accumulation steps.
        """
        self.replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self.batch = Batch(model, data)
        self.recorder = Recorder()
        self._model = model
        self._copies = copies
        # A loss cannot know which optimizer it is for, so a sum is added up only if they all agree.
        self._micro_batches = max(sizes) if len(sizes) == 1 else 1
        self._is_in_keras_s_step = not overrides(model, step_name)
        self._step_graph = current_graph()
        self._shares: dict[Term, Share] = {}
        self._added_terms: dict[Any, list[Term]] = {}  # by layers, as in `Listener.known`
        self.backward = BackwardPasses(self.recorder, accumulates=max(sizes, default=1) > 1)
        examples = self._share(Term(self.batch.examples, self.batch.examples, EXAMPLES))
        self.example_share = examples.factor
        self.all_examples = examples.count
        self.remainders = Remainders(self.backward, self.recorder)

    # The wrappers

    def keras_step(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps Keras's `train_step` or `test_step`, which a step of the user's may call."""
        before = self._is_in_keras_s_step
        self._is_in_keras_s_step = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_in_keras_s_step = before

    def compute_loss(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps the model's method, which may be the user's."""
        is_nested = current_graph() is not self._step_graph
        # Replicas cannot exchange counts inside another function or a loop.
        if current_listener.get() or (is_nested and self.replicas > 1):
            return method(*args, **kwargs)
        if is_nested:
            # The function's trace outlives this step's tensors.
            self.batch = Batch(self._model, (args, kwargs))
        loss = self._weighed(lambda listener: call_inlined(method, *args, **kwargs))
        if self._is_in_keras_s_step and self.replicas > 1:
            # Keras's step multiplies by the number of replicas for its logs.
            return self.backward.substituted(Substitute(loss / self.replicas, [(loss, 1.0)]))
        return loss

    def call_loss(self, method: Method, loss: keras.Loss, *args: Any, **kwargs: Any) -> Any:
        """Wraps `keras.Loss.__call__`."""
        if listener := current_listener.get():
            return listener.call_loss(method, loss, *args, **kwargs)
        if self._is_in_keras_s_step:
            # A layer calls it for `add_loss`, and `compute_loss` will weigh the result.
            listener = Listener(self.batch, Recorder(), self.replicas)
            with listener.listening():
                value = listener.call_loss(method, loss, *args, **kwargs)
            self._added_terms.update(listener.known)
            return value
        # A step of the user's may call a loss itself. What it then divides a sum by is unknown.
        is_mean = loss.reduction not in ("sum", "none", None)
        if is_mean and current_graph() is self._step_graph:
            return self._weighed(lambda listener: listener.call_loss(method, loss, *args, **kwargs))
        return method(loss, *args, **kwargs)

    def compute_average_loss(
        self,
        method: Method,
        per_example_loss: Any,
        sample_weight: Any = None,
        global_batch_size: Any = None,
    ) -> Any:
        """Wraps the function of `tf.nn`, which divides by the examples of all replicas."""
        value = method(per_example_loss, sample_weight, global_batch_size)
        term = of_average_loss(
            self.batch, value, per_example_loss, global_batch_size, self.replicas
        )
        if listener := current_listener.get():
            return listener.undivided_term(term)
        self.remainders.note(term)
        return value

    def scale_regularization_loss(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps the function of `tf.nn`, which divides by the number of replicas."""
        value = method(*args, **kwargs)
        if listener := current_listener.get():
            return listener.undivided(value)
        self.remainders.note(Term(value, self.batch.examples, EXAMPLES, is_shared=True))
        return value

    def gradient(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps `GradientTape.gradient`."""
        return self.backward.gradient(self._seeds, method, *args, **kwargs)

    # Weighing

    def _seeds(self, target: Any, variables: Sequence[Any]) -> Seeds | None:
        is_in_user_s_step = not self._is_in_keras_s_step and current_graph() is self._step_graph
        is_wanted = self.remainders.in_any_loss or (self.weighs_remainders and is_in_user_s_step)
        if not is_wanted:
            return None
        reading = self.remainders.read(target, variables, self.batch)
        return self._seeds_for(reading) if reading else None

    def _weighed(self, compute: Callable[[Listener], Any]) -> Any:
        """Computes a loss as one device would, and returns it weighed."""
        listener = self.listener_class(self.batch, self.recorder, self.replicas)
        listener.known.update(self._added_terms)
        # In a step of the user's, a layer may have added a loss that is weighed already.
        listener.known.update({loss.ref(): [] for loss in self.backward.weighed})
        with listener.listening():
            loss = compute(listener)
        for update, value in listener.logs:
            if _is_float_scalar(value):
                value = self._whole_value(value, listener.slopes(value, may_have_more=False))
            update(value)

        model = self._model
        has_own_loss = type(model).compute_loss is not keras_of(model).Model.compute_loss
        may_have_more = self.recorder.is_eager and bool(has_own_loss or model.losses)

        def weighed(part: Any) -> Any:
            if not _is_float_scalar(part):
                return part
            return self._weighed_scalar(part, listener.slopes(part, may_have_more))

        if isinstance(loss, tf.Tensor) and loss.shape.rank != 0:
            return self._weighed_array(loss, listener.is_sum(loss))
        # For a step of the user's, there may be several.
        return tf.nest.map_structure(weighed, loss)

    def _weighed_scalar(self, loss: Tensor, slopes: dict[Term, Tensor]) -> Tensor:
        seeds = self._seeds_for(Reading([loss], self.backward.slopes_of_weighed(loss), slopes))
        substitute = Substitute(self._whole_value(loss, slopes), seeds.pairs)
        return self.backward.substituted(substitute, seeds.terms)

    def _seeds_for(self, loss: Reading) -> Seeds:
        # The loss counts by its share of the examples, which is once in all for a regularizer.
        # Each weighed loss and each term then gets the difference to its own factor.
        base = self.example_share
        pairs = [(part, base) for part in loss.parts]
        for weighed, slope in loss.weighed:
            pairs.append((weighed, slope * tf.cast(1 - base, slope.dtype)))
        terms = []
        for term, slope in loss.slopes.items():
            pairs.append((term.value, slope * tf.cast(self._factor(term) - base, slope.dtype)))
            terms.append(self._weighed_term(term, slope))
        return Seeds(pairs, terms)

    def _weighed_array(self, loss: Tensor, is_sum: bool) -> Tensor:
        total = tf.reduce_sum(loss)
        term = Term(total, None, SUMS) if is_sum else Term(total, self.batch.examples, EXAMPLES)
        factor = self._factor(term)
        weighed = WeighedTerm(term, factor, self._share(term).count)
        return self.backward.substituted(Substitute(loss, [(loss, factor)]), [weighed])

    def _weighed_term(self, term: Term, slope: Tensor) -> WeighedTerm:
        factor = slope * tf.cast(self._factor(term), slope.dtype)
        return WeighedTerm(term, factor, self._share(term).count)

    def _whole_value(self, loss: Tensor, slopes: dict[Term, Tensor]) -> Tensor:
        """Returns the value that a loss has for the batches of all replicas together."""
        if self.replicas == 1:
            return loss
        for term, slope in slopes.items():
            loss += tf.cast(slope * (self._share(term).value - term.value), loss.dtype)
        # The mean of no examples is NaN. Keras's step counts each replica's logs by its examples,
        # but what a user's step returns counts equally, so it needs the others' value.
        if not self._is_in_keras_s_step:
            share = tf.cast(self.example_share, loss.dtype)
            return self._sum_of_replicas(tf.math.multiply_no_nan(loss, share))
        return tf.where(
            (self.batch.examples == 0) & tf.math.is_nan(loss), tf.zeros_like(loss), loss
        )

    def _sum_of_replicas(self, value: Tensor) -> Tensor:
        with _keeping_added_losses(self._model):
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.stop_gradient(value))

    def _factor(self, term: Term) -> Tensor:
        # An accumulation takes the mean of its micro-batches, which is 1/k of their sum.
        return self._share(term).factor * (self._micro_batches if term.count is None else 1)

    def _share(self, term: Term) -> Share:
        if term not in self._shares:
            self._shares[term] = self._exchange(term)
        return self._shares[term]

    def _exchange(self, term: Term) -> Share:
        one = tf.ones([])
        count = one if term.count is None else tf.stop_gradient(term.count)
        if self.replicas == 1:
            return Share(one, count, term.value)
        # The mean of no examples is NaN.
        amount = tf.math.multiply_no_nan(term.value, tf.cast(count, term.value.dtype))
        sums = tf.stack([tf.cast(count, tf.float64), tf.cast(amount, tf.float64)])
        total, amount = tf.unstack(self._sum_of_replicas(sums))
        if term.count is None:
            return Share(one / self._copies, one, tf.cast(amount / self._copies, term.value.dtype))
        scale = self.replicas if term.is_shared else 1
        factor = scale * tf.math.divide_no_nan(count, as_count(total))
        value = scale * tf.math.divide_no_nan(amount, total)
        return Share(factor, as_count(total) / self._copies, tf.cast(value, term.value.dtype))
