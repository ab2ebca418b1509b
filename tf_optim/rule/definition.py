"""The classes and decorators from which a rule is made."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf

from tf_optim.arguments import Number
from tf_optim.rule.parameter_info import ParameterInfo, Shape

Tensor: TypeAlias = tf.Tensor
"""A tensor."""
State: TypeAlias = Mapping[str, Tensor]
"""Tensors by name, such as a variable's slots."""
Result: TypeAlias = tuple[Tensor, State]
"""What an `update` returns: the new weights, and the slots that it has changed."""

REFRESH_IN = "refresh_in"
"""The name of the scalar slot that counts the steps until a rule's `refresh` runs."""


class Settings(SimpleNamespace):
    """One variable's settings, as attributes with the names of the constructor's arguments.

    A rule sees numbers as scalar tensors, decay factors as `Decay`, and flags as Python values. It
    also gets `lr`, `weight_decay`, `t` (this variable's step, from 1) and `first` (whether `t` is
    1). The functions that describe state see Python values only.

    Args:
        **kwargs: The settings, by name.
    """

    def replace(self, **changes: Any) -> Settings:
        """Returns a copy with some settings changed or added.

        Args:
            **changes: The new values, by name.
        """
        return Settings(**{**vars(self), **changes})


class Decay(NamedTuple):
    """A decay factor `beta`, with the terms that float32 cannot derive from it accurately.

    Args:
        rate: `beta` itself.
        rest: `1 - beta`.
        gain: `1 / (1 - beta**t)`, the bias correction at step `t`.
        root: `sqrt(1 - beta**t)`.
    """

    rate: Tensor
    rest: Tensor
    gain: Tensor
    root: Tensor

    @classmethod
    def of(cls, rate: Tensor, power: Tensor) -> Decay:
        """Returns the `Decay` of a factor at one step.

        Args:
            rate: The factor `beta`, best in float64.
            power: `beta**t`.
        """
        return cls(rate, 1.0 - rate, 1.0 / (1.0 - power), tf.sqrt(1.0 - power))

    def average(self, old: Tensor, new: Tensor) -> Tensor:
        """Returns the next value of a moving average: `beta * old + (1 - beta) * new`.

        Args:
            old: The average so far.
            new: The value to take in.
        """
        return self.rate * old + self.rest * new


@dataclass(frozen=True)
class Slot:
    """Describes one tensor of state that a rule keeps for each variable.

    Args:
        name: Its key in the state that the rule gets and returns.
        initial: The value that its elements start from.
        shape: Its shape. `None` is the variable's.
        per_row: Whether its first axis is the variable's first, so that rows can be updated alone.
        exact: Whether it keeps full precision, whatever `state_dtype` says.
        quantizable: Whether it bears an error in proportion to the size of neighbouring elements.
            If not, `state_dtype="int8"` stores it as bfloat16.
    """

    name: str
    initial: float = 0.0
    shape: Shape | None = None
    per_row: bool = True
    exact: bool = False
    quantizable: bool = True


def scalar_slot(name: str, initial: float = 0.0) -> Slot:
    """Returns a `Slot` that holds one number for the whole variable, in full precision.

    Args:
        name: Its key in the state.
        initial: The value that it starts from.
    """
    return Slot(name, initial, shape=(), per_row=False, exact=True)


@dataclass(frozen=True)
class GlobalReduction:
    """Scalars that all of an algorithm's variables share, and that move with sums over those
    variables.

    The rule reads the old value of a scalar `x` as `h.x`, and the new one as `h.next_x`. Prodigy's
    estimate of the step size is an example.

    Args:
        initial: `h -> dict`. The scalars' first values, by name.
        measure: `(w, g, state, h) -> list`. One variable's term of each sum.
        combine: `(sums, h) -> dict`. The scalars' new values.
        settings: The names of the settings that all groups must share.
        ranges: The values that a scalar can have, by its name. Saved state with another is refused.
    """

    initial: Callable[[Settings], Mapping[str, float]]
    measure: Callable[[Tensor, Tensor, State, Settings], Sequence[Tensor]]
    combine: Callable[[Sequence[Tensor], Settings], State]
    settings: tuple[str, ...] = ()
    ranges: Mapping[str, Number] = field(default_factory=dict)


@dataclass(frozen=True)
class Drift:
    """What a rule does to a row in the steps in which its gradient is zero, in closed form.

    `catch_up=True` needs it. `Drift()` says that such steps change nothing.

    Args:
        decays: For each slot that shrinks in such a step, the name of the setting that multiplies
            it.
        series: Functions `h -> (gain, ratio)` of a step's settings. For each, the optimizer sums
            `gain * ratio**j` over the missed steps `j` = 1, 2, ..., in float64. It allows for
            changing settings and for weight decay.
        prepare: `sums -> numbers`. Turns a row's sums into as many numbers for `distance`.
        distance: `(state, numbers) -> change of w`, from the state before those steps. Numbers that
            are all zero must give zero. A weight average passes weighted means of the sums through
            these two functions, and needs the same mean of the changes.
    """

    decays: Mapping[str, str] = field(default_factory=dict)
    series: Sequence[Callable[[Settings], tuple[Tensor, Tensor]]] = ()
    prepare: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list
    distance: Callable[[State, Sequence[Tensor]], Tensor] = lambda state, numbers: 0.0


_Update = TypeVar("_Update", bound=Callable[..., Result])
_Function = TypeVar("_Function", bound=Callable[..., Any])
_elementwise: weakref.WeakSet[Callable[..., Result]] = weakref.WeakSet()
_packable: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def elementwise(update: _Update) -> _Update:
    """Declares that an `update` treats each weight alone, and never looks at a shape.

    It then runs faster.

    It is traced once, with tensors of unknown rank, and may be run on one part of them at a time.
    The mark is on the function, so a rule that is derived from another with a new `update` does not
    inherit it.

    Args:
        update: The function to mark. It must not take a norm, a mean or a matrix product.

    Returns:
        The same function.
    """
    _elementwise.add(update)
    return update


def packable(function: _Function) -> _Function:
    """Declares that a rule's function treats each weight alone, apart from `norm`, `norm64` and
    `rms`.

    Small variables are then updated together, as they are with `elementwise`. The function gets one
    matrix with all their weights. Each setting, scalar slot and norm is a column that broadcasts
    against it.

    Args:
        function: An `update`. If the rule has an `evaluate`, a `resume` or a `measure`, mark it
            too.

    Returns:
        The same function.
    """
    _packable.add(function)
    return function


@dataclass(frozen=True, eq=False)
class Rule:
    """An algorithm: a pure function of tensors, and a description of its state.

    Set it as the `rule` of a subclass of `tf_optim.Optimizer`. Only `update` and `slots` are
    required.

    Example:
        ```python
        from tf_optim.arguments import DECAY
        from tf_optim.rule import Rule, elementwise, keeps

        @elementwise
        def signum(w, g, state, h):
            m = h.beta.average(state["momentum"], g)
            return w - h.lr * tf.sign(m), {"momentum": m}

        class Signum(tf_optim.Optimizer):
            rule = Rule(signum, keeps("momentum"), rowwise=True)
            ranges = {"beta": DECAY}

            def __init__(self, learning_rate=1e-3, beta=0.9, **kwargs):
                super().__init__(learning_rate, beta=beta, **kwargs)

        model.compile(optimizer=Signum(), loss="mse")
        model.fit(x, y)
        ```

    Args:
        update: `(w, g, state, h) -> (w, state)`. One step for one variable, from its weights,
            gradient, slots and `Settings`. State that it does not return stays as it is.
        slots: `(h, shape) -> list of Slot`. The state to keep for a variable of that shape.
        derive: `h -> dict`. Further scalars for `h`, computed in float64 for all variables at once.
        specialize: `(h, ParameterInfo) -> dict`. Further Python values for `h`; each distinct
            result is compiled on its own. `plan()` and `summary()` show one named `rule` as the
            variable's algorithm, and a `MatrixView` named `matrix`. `elementwise=True` says that
            `update` is `elementwise` for this variable.
        rowwise: Whether rows are independent, so that a sparse gradient can stay sparse and state
            can be split by rows. `None` assumes so only where the user sets `lazy`; `False` refuses
            `lazy`.
        zero_gradient_is_noop: `names of slots -> bool`. Whether a zero gradient changes nothing.
        decays_inside: Whether `update` applies `h.weight_decay` itself.
        steps: Whether `update` adds a step to `w`, which `cautious` can mask.
        reduction: A `GlobalReduction`, for scalars that depend on all variables.
        refresh: `(g, state, h) -> state`. Runs before `update`, and outside XLA, when the scalar
            slot `REFRESH_IN` has counted down to 0.
        evaluate: `(w, state, h) -> (w, state)`. Turns the training weights into the ones to serve.
        evaluate_writes: The names of the slots that `evaluate` changes.
        resume: The inverse of `evaluate`.
        offsets: The names of slots that lead from `w` to other weights, which must obey the
            variable's constraint too.
        drift: A `Drift`, which `catch_up` needs. The rule must be `rowwise`.
        fade: `(state, h) -> state`. With `unlisted_rows="skip_weights"`, the slots of a row that
            has no gradient. Those that it does not return change as for a zero gradient.
        restarts: The names of slots that go back to their initial values when the user replaces the
            weights, because they would pull the new weights toward the old ones.
        weight_copies: The names of slots that hold earlier weights. In a row that `warm_start`
            adds, they get that row's weights instead of their initial value.
        move_rows: `(state, rows, h) -> state`. For `warm_start`, the new values of the slots that
            mix a table's rows. `rows` has each new row's old row or -1, and `h` the Python values.
            Without it, or if it returns none, such a table is refused.
    """

    update: Callable[[Tensor, Tensor, State, Settings], Result]
    slots: Callable[[Settings, Shape], Sequence[Slot]]
    derive: Callable[[Settings], State] | None = None
    specialize: Callable[[Settings, ParameterInfo], Mapping[str, Any]] | None = None
    rowwise: bool | None = None
    zero_gradient_is_noop: Callable[[Collection[str]], bool] = lambda slots: False
    decays_inside: bool = False
    steps: bool = True
    reduction: GlobalReduction | None = None
    refresh: Callable[[Tensor, State, Settings], State] | None = None
    evaluate: Callable[[Tensor, State, Settings], Result] | None = None
    evaluate_writes: tuple[str, ...] = ()
    resume: Callable[[Tensor, State, Settings], Result] | None = None
    offsets: tuple[str, ...] = ()
    drift: Drift | None = None
    fade: Callable[[State, Settings], State] | None = None
    restarts: tuple[str, ...] = ()
    weight_copies: tuple[str, ...] = ()
    move_rows: Callable[[State, Tensor, Settings], State] | None = None

    @property
    def is_elementwise(self) -> bool:
        """Whether `update` is marked with `elementwise`."""
        return any(self.update is marked for marked in _elementwise)

    @property
    def is_packable(self) -> bool:
        """Whether `update` is marked with `packable`."""
        return any(self.update is marked for marked in _packable)

    @property
    def others_are_packable(self) -> bool:
        """Whether `evaluate`, `resume` and `measure` are each missing or marked with `packable`."""
        others = [self.evaluate, self.resume, self.reduction and self.reduction.measure]
        return all(
            any(function is marked for marked in _packable) for function in others if function
        )


def keeps(*names: str) -> Callable[[Settings, Shape], Sequence[Slot]]:
    """Returns the `slots` of a rule whose state is shaped like the variable and starts at zero.

    Args:
        *names: The name of each slot.
    """
    return lambda h, shape: [Slot(name) for name in names]
