"""The newer algorithms and the add-ons against float64 NumPy statements of their papers."""

import keras
import numpy as np
import pytest
from helpers import assert_close, compiled, make_gradients, make_variables, named, train, values

import tf_optim

KERNEL = {"dense/kernel": (6, 3)}


def problem(count, shapes=KERNEL, dtype="float64"):
    variables, steps = make_variables(shapes, dtype), make_gradients(count, shapes, dtype=dtype)
    return (
        variables,
        steps,
        values(variables)[0].astype(float),
        [grads[0].astype(float) for grads in steps],
    )


def soap(w, grads, rate, b1, b2, eps, decay, every, sides):
    """Algorithms 3 and 4 of Vyas et al., with the first bases from the first gradient.

    As in the authors' code, a refresh first sorts a basis, and v with it, by the estimated
    eigenvalues.
    """
    m, v = np.zeros_like(w), np.zeros_like(w)
    factors = [np.zeros((n, n)) for n in w.shape]
    first = [grads[0] @ grads[0].T, grads[0].T @ grads[0]]
    q = [
        np.linalg.eigh(f)[1][:, ::-1] if used else np.eye(len(f))
        for f, used in zip(first, sides, strict=True)
    ]
    for t, g in enumerate(grads, 1):
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (q[0].T @ g @ q[1]) ** 2
        n = q[0].T @ m @ q[1] / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        w = w * (1 - rate * decay) - rate * q[0] @ n @ q[1].T
        factors = [
            b2 * f + (1 - b2) * new for f, new in zip(factors, [g @ g.T, g.T @ g], strict=True)
        ]
        if t % every == 0:
            for axis in np.flatnonzero(sides):
                order = np.argsort(-np.diag(q[axis].T @ factors[axis] @ q[axis]))
                q[axis], v = (
                    np.linalg.qr(factors[axis] @ q[axis][:, order])[0],
                    np.take(v, order, axis),
                )
    return w


@pytest.mark.parametrize(
    ("shape", "sides"), [((4, 4), (True, True)), ((6, 3), (False, True)), ((6, 5), (False, False))]
)
def test_soap(shape, sides):
    variables, steps, w, grads = problem(11, {"dense/kernel": shape})
    options = {
        "weight_decay": 0.1,
        "precondition_frequency": 3,
        "max_precondition_dim": 4,
        "noise_floor": 0,
    }
    got = train(tf_optim.Soap(0.01, 0.9, 0.95, 1e-4, **options), variables, steps)
    assert_close(got, [soap(w, grads, 0.01, 0.9, 0.95, 1e-4, 0.1, 3, sides)])


def test_soap_when_strong_and_weak_directions_swap():
    variables, _, w, grads = problem(24, {"dense/kernel": (4, 4)})
    strengths = np.array([4, 2, 1, 0.5])
    grads = [g * (strengths if t < 6 else strengths[::-1])[:, None] for t, g in enumerate(grads)]
    optimizer = tf_optim.Soap(0.01, 0.9, 0.7, 1e-4, precondition_frequency=3, noise_floor=0)
    assert_close(
        train(optimizer, variables, [[g] for g in grads]),
        [soap(w, grads, 0.01, 0.9, 0.7, 1e-4, 0, 3, (1, 1))],
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_soap_passes_a_bad_first_gradient_on_to_the_weights_as_other_rules_do(bad):
    steps = make_gradients(4, KERNEL)
    steps[0][0][1, 1] = bad
    assert np.isnan(
        train(tf_optim.Soap(precondition_frequency=2), make_variables(KERNEL), steps)[0][1, 1]
    )


def test_soap_is_not_steered_by_rounding_where_the_gradient_has_low_rank():
    _, steps, _, _ = problem(25)
    steps = [[g - g.mean(1, keepdims=True)] for (g,) in steps]  # as for a softmax head
    results = [
        train(tf_optim.Soap(), make_variables(KERNEL, dtype), [[g.astype(dtype)] for (g,) in steps])
        for dtype in ("float32", "float64")
    ]
    assert_close(*results)


def test_ademamix_warms_up_alpha_and_beta_3():
    variables, steps, w, grads = problem(9)
    m = v = slow = 0
    for t, g in enumerate(grads, 1):
        share, start, end = t / 6, np.log(0.9), np.log(0.999)
        b3 = min(np.exp(start * end / ((1 - share) * end + share * start)), 0.999)
        m, v, slow = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g, b3 * slow + (1 - b3) * g
        w = w - 0.1 * (m / (1 - 0.9**t) + min(t * 5 / 4, 5) * slow) / (
            np.sqrt(v / (1 - 0.99**t)) + 1e-8
        )
    optimizer = tf_optim.AdEMAMix(
        0.1, 0.9, 0.99, 0.999, alpha_warmup_steps=4, beta_3_warmup_steps=6
    )
    assert_close(train(optimizer, variables, steps), [w], 1e-10)


def test_schedule_free_warms_up():
    variables, steps, y, grads = problem(7)
    x, z, v, total = y, y, 0, 0
    for t, g in enumerate(grads, 1):
        rate = 0.1 * min(1, t / 4)
        v, total = 0.99 * v + 0.01 * g * g, total + rate**2
        z = z - rate * (g / (np.sqrt(v / (1 - 0.99**t)) + 1e-8) + 0.2 * y)
        x = x + rate**2 / total * (z - x)
        y = 0.9 * x + 0.1 * z
    optimizer = tf_optim.ScheduleFreeAdamW(0.1, 0.9, 0.99, warmup_steps=4, weight_decay=0.2)
    assert_close(train(optimizer, variables, steps), [y], 1e-10)
    optimizer.finalize_variable_values(variables)
    assert_close(variables, [x], 1e-10)


def test_lookahead():
    variables, steps, w, grads = problem(8)
    slow = w
    for t, g in enumerate(grads, 1):
        w = w - 0.1 * g
        if t % 3 == 0:
            w = slow = slow + 0.4 * (w - slow)
    assert_close(
        train(tf_optim.SGD(0.1, lookahead_steps=3, lookahead_alpha=0.4), variables, steps),
        [w],
        1e-10,
    )


def test_cautious_updates():
    variables, steps, w, grads = problem(5)
    m = 0
    for g in grads:
        m = 0.9 * m + g
        mask = m * g > 0
        w = w * (1 - 0.1 * 0.2) - 0.1 * m * mask / mask.mean()
    assert_close(
        train(tf_optim.Momentum(0.1, cautious=True, weight_decay=0.2), variables, steps), [w], 1e-10
    )


def test_adaptive_gradient_clipping_is_by_unit_and_spares_biases():
    variables, steps, w, grads = problem(3, {"conv/kernel": (2, 2, 4), "conv/bias": (4,)})
    bias = variables[1].numpy() - 0.1 * sum(step[1] for step in steps)
    for g in grads:
        size, length = (np.sqrt((x**2).sum((0, 1))) for x in (w, g))
        w = w - 0.1 * g * np.where(length / np.maximum(size, 1e-3) > 0.9, 0.9 * size / length, 1)
    assert_close(train(tf_optim.SGD(0.1, adaptive_clip=0.9), variables, steps), [w, bias], 1e-10)


def transformer():
    ids = keras.Input((3,), dtype="int32")
    x = keras.layers.Embedding(5, 6, name="tokens")(ids)
    x = keras.layers.LayerNormalization(name="norm")(
        x + keras.layers.MultiHeadAttention(2, 2, name="attention")(x, x)
    )
    x = keras.layers.Conv1D(4, 2, name="conv")(x)
    return keras.Model(ids, keras.layers.Dense(5, name="head")(x))


def muon_paths(optimizer):
    return [
        "/".join(line["path"].split("/")[-2:])
        for line in optimizer.plan()
        if line["rule"] == "Muon"
    ]


HIDDEN = ["query/kernel", "key/kernel", "value/kernel", "attention_output/kernel", "conv/kernel"]


def test_muon_takes_hidden_matrices_in_their_right_view_and_leaves_the_rest_to_adamw():
    model = transformer()
    optimizer, variables = tf_optim.create_optimizer(model, "muon", 0.1), model.trainable_variables
    assert muon_paths(optimizer) == HIDDEN
    (grads,), before = make_gradients(1, {v.path: v.shape for v in variables}), values(variables)
    after = train(optimizer, variables, [grads])
    views = dict(zip(HIDDEN, [(6, 4)] * 3 + [(4, 6), (12, 4)], strict=True))
    for variable, g, old, new in zip(variables, grads, before, after, strict=True):
        view, step = views.get("/".join(variable.path.split("/")[-2:])), np.sign(g)
        if view:  # the iteration acts on the singular values alone
            u, s, vt = np.linalg.svd(
                g.reshape(view).astype(float) / np.linalg.norm(g), full_matrices=False
            )
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            step = (0.2 * max(view) ** 0.5 * (u * s) @ vt).reshape(g.shape)
        assert_close([new], [old - 0.1 * step])


def test_muon_s_choice_can_be_overridden_is_shown_and_is_saved(tmp_path):
    model, bare, lines = transformer(), tf_optim.Muon(), []
    bare.build(model.trainable_variables)
    assert muon_paths(bare) == [*HIDDEN, "head/kernel"]
    groups = [{"params": "attention", "use_muon": False}, {"params": "tokens", "use_muon": True}]
    compiled(model, tf_optim.create_optimizer(model, "muon", groups=groups)).save(
        tmp_path / "m.keras"
    )
    optimizer = keras.saving.load_model(tmp_path / "m.keras").optimizer
    assert muon_paths(optimizer) == ["tokens/embeddings", "conv/kernel"]
    optimizer.summary(lines.append)
    assert any("conv/kernel" in line and "│ Muon" in line for line in lines[0].splitlines())


@pytest.mark.parametrize(
    "make", [lambda: tf_optim.ScheduleFreeAdamW(0.1), lambda: tf_optim.Prodigy(d0=0.01)]
)
def test_a_weight_held_by_its_constraint_leaves_no_trace(make):
    optimizer, w = make(), named("w", [0.0])
    w.constraint = keras.constraints.NonNeg()
    train(optimizer, [w], [[np.float32([1])]] * 30)
    optimizer.finalize_variable_values([w])
    assert_close([w, getattr(optimizer, "d", 0.01)], [[0], 0.01])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_soap_trains_a_matrix_that_has_gradients_on_other_steps_only():
    variables, (kernel, bias) = make_variables(), make_gradients(1)[0]
    before = variables[0].numpy()
    after, _ = train(tf_optim.Soap(0.1), variables, [[None, bias], [kernel, None]])
    assert np.sum((before - after) * kernel) > 0.1


def test_lookahead_leaves_a_frozen_variable():
    optimizer, a, b = tf_optim.SGD(1, lookahead_steps=2), named("a", 0.0), named("b", 0.0)
    optimizer.apply([1.0, 1.0], [a, b])
    b.trainable = False
    optimizer.apply([1.0], [a])
    assert values([a, b]) == [-1, -1]
