"""One optimizer step on given tensors, in each library. torch and optax take part where they are
installed.
"""

from __future__ import annotations

import importlib.util
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from timing import Step
from workloads import Shapes

import tf_optim

RATE, DECAY, AVERAGE = 1e-3, 0.01, 0.99


class Case(NamedTuple):
    name: str  # of the class, in Keras and here
    options: dict[str, Any]
    updated: int  # tensors read and written, for each weight
    read: int  # tensors only read, counting those that a norm forces to be read again


CASES = {
    "AdamW": Case("AdamW", {"weight_decay": DECAY}, 3, 1),
    "AdamW, clip, average": Case(
        "AdamW", {"weight_decay": DECAY, "global_clipnorm": 1.0, "use_ema": True}, 4, 2
    ),
    "SGD, momentum": Case("SGD", {"momentum": 0.9}, 2, 1),
    "Lion": Case("Lion", {"weight_decay": DECAY}, 2, 1),
    "Lamb": Case("Lamb", {"weight_decay": DECAY}, 3, 4),
}


def arrays(shapes: Shapes, seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def tensorflow_step(library: Any, case: Case, shapes: Shapes, mode: str = "graph") -> Step:
    """`mode` is "eager", "graph" (as `fit` runs on a CPU) or "xla". The gradients are captured, not
    passed.
    """
    variables = [keras.Variable(x) for x in arrays(shapes, 0)]
    grads = [tf.constant(x) for x in arrays(shapes, 1)]
    optimizer = getattr(library, case.name)(RATE, **case.options)
    if mode == "eager":
        return lambda: optimizer.apply(grads, variables)
    # In variables, so that no compiler takes them for constants; reading one copies nothing.
    held = [tf.Variable(g, trainable=False) for g in grads]
    return tf.function(
        lambda: optimizer.apply([g.value() for g in held], variables),
        jit_compile=mode == "xla",
        autograph=False,
    )


def torch_step(case: Case, shapes: Shapes) -> Step | None:
    if case.name not in ("AdamW", "SGD", "Muon") or not importlib.util.find_spec("torch"):
        return None
    import torch  # noqa: PLC0415

    weights = [torch.from_numpy(x).requires_grad_() for x in arrays(shapes, 0)]
    for weight, grad in zip(weights, arrays(shapes, 1), strict=True):
        weight.grad = torch.from_numpy(grad)
    own = {"momentum": 0.9} if case.name == "SGD" else {"weight_decay": DECAY}
    optimizer = getattr(torch.optim, case.name)(
        weights, RATE, **own, **({} if case.name == "Muon" else {"fused": True})
    )
    if "use_ema" not in case.options:
        return optimizer.step
    averages, average = (
        [w.detach().clone() for w in weights],
        torch.optim.swa_utils.get_ema_multi_avg_fn(AVERAGE),
    )

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        average(averages, weights, None)

    return step


def optax_step(case: Case, shapes: Shapes) -> Step | None:
    if not importlib.util.find_spec("optax"):
        return None
    import jax  # noqa: PLC0415
    import optax  # noqa: PLC0415

    rule = (
        optax.sgd(RATE, 0.9)
        if case.name == "SGD"
        else getattr(optax, case.name.lower())(RATE, weight_decay=DECAY)
    )
    averaging = "use_ema" in case.options
    rule = optax.chain(optax.clip_by_global_norm(1.0), rule) if averaging else rule
    weights, grads = ([jax.numpy.array(x) for x in arrays(shapes, seed)] for seed in (0, 1))

    def update(carried: Any, grads: Any) -> Any:
        weights, state, averages = carried
        steps, state = rule.update(grads, state, weights)
        weights = optax.apply_updates(weights, steps)
        return (
            weights,
            state,
            optax.incremental_update(weights, averages, 1 - AVERAGE) if averaging else None,
        )

    compiled = jax.jit(update, donate_argnums=0)
    carried = [(weights, rule.init(weights), [w.copy() for w in weights] if averaging else None)]

    def step() -> None:
        carried[0] = jax.block_until_ready(compiled(carried[0], grads))

    return step


def least_step(shapes: Shapes) -> Step:
    """w += g for each tensor, with no state: the least that any optimizer costs in
    a `tf.function`.
    """
    pairs = [(tf.Variable(x), tf.Variable(x)) for x in arrays(shapes, 0)]

    def step() -> None:
        for w, g in pairs:
            w.assign_add(g.value(), read_value=False)

    return tf.function(step, autograph=False)


def bandwidth_step(weights: int) -> Step:
    """x += y over as many bytes as AdamW keeps for `weights`: 3 floats moved for each of
    2·`weights` elements.
    """
    x, y = (tf.Variable(tf.ones([2 * weights])) for _ in range(2))
    return tf.function(lambda: (x.assign_add(y, read_value=False), None)[1], autograph=False)


def memory_limit(case: Case, bandwidth_milliseconds: float) -> float:
    """The time that the bytes of `case` take at the bandwidth that `bandwidth_step` reached."""
    return bandwidth_milliseconds * (2 * case.updated + case.read) / 6


LIBRARIES = {"ours": tf_optim, "keras": keras.optimizers}
