"""The interface for writing an algorithm: a pure function of tensors, and a description of its state.

docs/extending.md has a whole example.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf

from . import mode
from .parameter_info import MatrixView, ParameterInfo, Shape

__all__ = [
    "REFRESH_IN",
    "Decay",
    "Drift",
    "GlobalReduction",
    "MatrixView",
    "ParameterInfo",
    "Result",
    "Rule",
    "Settings",
    "Shape",
    "Slot",
    "State",
    "Tensor",
    "after",
    "elementwise",
    "keeps",
    "norm",
    "norm64",
    "rms",
    "scalar_slot",
]

Tensor: TypeAlias = tf.Tensor
State: TypeAlias = Mapping[str, Tensor]
Result: TypeAlias = tuple[Tensor, State]

REFRESH_IN = "refresh_in"

# A CPU sums float32 squares faster than float64 ones, which repays a branch from this many weights on.
# On a GPU the branch would make the host wait.
FLOAT32_NORM_FROM = 1 << 16


class Settings(SimpleNamespace):
    """One variable's settings, by their constructor names.

    A rule sees numbers as scalar tensors, decay rates as `Decay`, and flags as Python values. It also gets
    `lr`, `weight_decay`, `t` (this variable's step, from 1) and `first` (whether `t` is 1).
    The hooks that describe state see Python values only.
    """

    def replace(self, **changes: Any) -> Settings:
        return Settings(**{**vars(self), **changes})


class Decay(NamedTuple):
    """A decay rate β with the terms that float32 cannot derive from it accurately."""

    rate: Tensor
    rest: Tensor  # 1 - β
    gain: Tensor  # 1 / (1 - βᵗ): the bias correction
    root: Tensor  # √(1 - βᵗ)

    @classmethod
    def of(cls, rate: Tensor, power: Tensor) -> Decay:
        """From β and βᵗ."""
        return cls(rate, 1.0 - rate, 1.0 / (1.0 - power), tf.sqrt(1.0 - power))

    def average(self, old: Tensor, new: Tensor) -> Tensor:
        """β·old + (1-β)·new."""
        return self.rate * old + self.rest * new


@dataclass(frozen=True)
class Slot:
    """One tensor of state that a rule keeps for each variable."""

    name: str
    initial: float = 0.0
    shape: Shape | None = None  # None: the variable's
    per_row: bool = True  # axis 0 is the variable's axis 0, so rows can be updated alone
    exact: bool = False  # keeps full precision whatever `state_dtype` says
    quantizable: bool = True  # bears an error in proportion to its neighbours' size; if not, "int8" gives it bfloat16


def scalar_slot(name: str, initial: float = 0.0) -> Slot:
    return Slot(name, initial, shape=(), per_row=False, exact=True)


@dataclass(frozen=True)
class GlobalReduction:
    """Scalars that all of an algorithm's variables share, and that move with sums over those variables.

    `measure` gives one variable's terms of the sums, and `combine` turns the sums into the new scalars. The rule
    reads the old value of a scalar `x` as `h.x` and the new one as `h.next_x`.
    """

    initial: Callable[[Settings], Mapping[str, float]]
    measure: Callable[[Tensor, Tensor, State, Settings], Sequence[Tensor]]
    combine: Callable[[Sequence[Tensor], Settings], State]
    settings: tuple[str, ...] = ()  # those that a group cannot vary
    appended: tuple[str, ...] = ()  # scalars that older files may lack; they follow the slots in `optimizer.variables`


@dataclass(frozen=True)
class Drift:
    """What a rule does to a row in the steps in which its gradient is zero, in closed form. `catch_up` needs it.

    Attributes:
        decays: for each slot that shrinks in such a step, the setting that it is multiplied by.
        series: functions of a step's settings that give `(gain, ratio)`. For each, the optimizer sums gain·ratioʲ over
            the missed steps j = 1, 2, …, in float64, and allows for changing settings and for weight decay.
        prepare: turns a row's sums into as many numbers for `distance`.
        distance: `(state, numbers) -> the change of w`, from the state before those steps. Numbers that are all zero
            must give zero.
    """

    decays: Mapping[str, str] = field(default_factory=dict)
    series: Sequence[Callable[[Settings], tuple[Tensor, Tensor]]] = ()
    prepare: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list
    distance: Callable[[State, Sequence[Tensor]], Tensor] = lambda state, numbers: 0.0


_Class = TypeVar("_Class")
_Update = TypeVar("_Update", bound=Callable[..., Result])
_elementwise: weakref.WeakSet[Callable[..., Result]] = weakref.WeakSet()


def elementwise(update: _Update) -> _Update:
    """Declares that an `update` treats each weight alone, and never looks at a shape. It then runs faster.

    It is traced once, with tensors of unknown rank, and may be run on one part of them at a time. The mark is on the
    function, so a rule that is derived from another with a new `update` does not inherit it.
    """
    _elementwise.add(update)
    return update


def _with_aliases(**aliases: str) -> Callable[[_Class], _Class]:
    """Lets a dataclass take and give each field also under the name that it had in an earlier release."""

    def decorate(cls: Any) -> Any:
        init = cls.__init__

        @functools.wraps(init)
        def renamed(self: Any, *args: Any, **kwargs: Any) -> None:
            given = {name: kwargs.pop(alias) for alias, name in aliases.items() if alias in kwargs}
            init(self, *args, **{**kwargs, **given})

        def unpickled(self: Any, state: Mapping[str, Any]) -> None:
            vars(self).update({aliases.get(name, name): value for name, value in state.items()})

        cls.__init__, cls.__setstate__ = renamed, unpickled
        for alias, name in aliases.items():
            setattr(cls, alias, property(operator.attrgetter(name)))
        return cls

    return decorate


@_with_aliases(rests="zero_gradient_is_noop", pool="reduction")
@dataclass(frozen=True, eq=False)
class Rule:
    """An algorithm. Only `update` and `slots` are needed; the rest is optional.

    Attributes:
        update: `(w, g, state, h) -> (w, state)`. State that it does not return stays as it is.
        slots: the state to keep for a variable of a given shape.
        derive: further scalars for `h`, computed in float64, for all variables at once.
        specialize: further Python values for `h`; each distinct result gets its own kernel. One named `rule`
            is what `plan()` and `summary()` call the algorithm for that variable, and they show a `MatrixView`
            named `matrix`.
        rowwise: whether rows are independent, so that a sparse gradient can stay sparse and state can be split by
            rows. None assumes so only where the user sets `lazy`; False refuses `lazy`.
        zero_gradient_is_noop: given its slots' names, whether a zero gradient changes nothing.
        decays_inside: `update` applies `h.weight_decay` itself.
        steps: `update` adds a step to `w`, which `cautious` can mask.
        reduction: see `GlobalReduction`.
        refresh: `(g, state, h) -> state`, run before `update` and outside XLA when the scalar slot
            `REFRESH_IN` has counted down to 0.
        evaluate: `(w, state, h) -> (w, state)`: turns the training weights into the ones to serve.
        evaluate_writes: the slots that `evaluate` changes.
        resume: the inverse of `evaluate`.
        offsets: slots that lead from `w` to other weights, which must obey the variable's constraint too.
        drift: see `Drift`. The rule must be `rowwise`.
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

    @property
    def is_elementwise(self) -> bool:
        return any(self.update is each for each in _elementwise)


def keeps(*names: str) -> Callable[[Settings, Shape], Sequence[Slot]]:
    """The `slots` of a rule whose state is shaped like the variable and starts at zero."""
    return lambda h, shape: [Slot(name) for name in names]


def after(first: Tensor, value: Tensor, h: Settings) -> Tensor:
    """`value`, computed after `first`. On a CPU, where the order matters, the optimizer finds it by itself."""
    return tf.where(h.t < 0, first, value)


def norm64(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The L2 norm in float64. It is finite exactly when all of `x` is. `axes` stay in the result, with size 1."""
    keep = axes is not None
    if x.dtype != tf.float64 and mode.current().float64:
        return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), axes, keep))
    if x.dtype != tf.float64:  # only the two factors of the norm go to the host
        x = tf.cast(x, tf.float32)
        unit = tf.clip_by_value(tf.reduce_max(tf.abs(x), axes, keep), 1e-30, 1e30)
        return tf.cast(unit, tf.float64) * tf.cast(tf.sqrt(tf.reduce_sum(tf.square(x / unit), axes, keep)), tf.float64)
    largest = tf.maximum(tf.reduce_max(tf.abs(x), axes, keep), 1.0)
    unit = tf.minimum(largest, 1e300)  # its reciprocal stays a normal number
    return unit * tf.sqrt(tf.reduce_sum(tf.square(x / unit), axes, keep))


def fits_float32(norms: Tensor) -> Tensor:
    """Whether the float32 squares behind these norms have neither overflowed nor lost a part that counts."""
    return tf.reduce_all((norms > 1e-10) & (norms < 1e18))


def norm(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The L2 norm in the type of `x`, without overflow in the squares."""

    def exact() -> Tensor:
        return tf.cast(norm64(x, axes), x.dtype)

    now, large = mode.current(), (x.shape.num_elements() or 0) >= FLOAT32_NORM_FROM
    if not (now.cpu and now.runs_as == "xla" and large and axes is None and x.dtype == tf.float32):
        return exact()
    rough = tf.sqrt(tf.reduce_sum(tf.square(x)))
    return tf.cond(fits_float32(rough), lambda: rough, exact)


def rms(x: Tensor) -> Tensor:
    return tf.cast(norm64(x) / max(x.shape.num_elements(), 1) ** 0.5, x.dtype)
