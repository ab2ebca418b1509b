"""State that was restored for a frozen variable behaves as live state does."""

import threading

import pytest
import saved_runs
import tensorflow as tf
from helpers import assert_same, compiled, fit, interrupt_at, named, small_data, small_model, train
from saved_runs import advance

import tf_optim
from tf_optim._runtime import frozen as frozen_state

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]

OPTIMIZERS = {
    "accumulation": lambda: tf_optim.SGD(0.1, gradient_accumulation_steps=3),
    "ema": lambda: tf_optim.Adam(
        0.1, gradient_accumulation_steps=3, use_ema=True, ema_momentum=0.7
    ),
    "swa": lambda: tf_optim.SGD(0.1, swa_start=1, swa_frequency=2),
    "overwrite": lambda: tf_optim.SGD(
        0.1, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=3
    ),
    "lookahead": lambda: tf_optim.SGD(0.1, lookahead_steps=3, gradient_accumulation_steps=2),
}


def new_model(kind, frozen=False):
    model = saved_runs.new_net()
    model.hidden.trainable = not frozen
    return compiled(model, OPTIMIZERS[kind]())


def run(kind, reload, unfreeze=True):
    """Four batches, two stretches with a frozen layer, and a last one.

    `reload` comes before each stretch.
    """
    model = new_model(kind)
    advance(model, 0, 4)
    model.hidden.trainable = False
    for start, stop in ((4, 8), (8, 13)):
        model = reload(compiled(model, model.optimizer), start)
        model.hidden.trainable = False
        advance(model, start, stop)
    model.hidden.trainable = unfreeze
    advance(model, 13, 18)
    weights = model.get_weights()
    model.optimizer.finalize_variable_values(model.weights)
    return [*weights, *model.get_weights()]


def assert_resumes(kind, route, folder, **options):
    def reload(model, step):
        saved_runs.write(model, folder / str(step))
        return saved_runs.read(new_model(kind, frozen=True), folder / str(step), route)

    assert_same(run(kind, reload, **options), run(kind, lambda model, step: model, **options))


@pytest.mark.grid
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_saving_twice_while_frozen_ends_as_the_unbroken_run(kind, tmp_path):
    assert_resumes(kind, "weights", tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("route", [route for route in saved_runs.ROUTES if route != "weights"])
def test_by_every_route(route, tmp_path):
    assert_resumes("ema", route, tmp_path)


@pytest.mark.cpu  # loading changes the packs, and with them the last bit on a GPU
def test_the_average_of_a_layer_that_stays_frozen_is_finalized(tmp_path):
    assert_resumes("ema", "weights", tmp_path, unfreeze=False)


def test_through_fit(tmp_path):
    def new():
        return compiled(small_model(("a", "b", "head")), OPTIMIZERS["accumulation"]())

    unbroken, resumed = new(), new()
    fit(unbroken)
    for model in (unbroken, resumed):
        model.layers[0].trainable = False
        compiled(model, model.optimizer)
    unbroken.save_weights(tmp_path / "m.weights.h5")
    resumed.load_weights(tmp_path / "m.weights.h5")
    for model in (unbroken, resumed):
        fit(model)
        model.layers[0].trainable = True
        fit(compiled(model, model.optimizer), data=small_data(24))
    assert_same(resumed.get_weights(), unbroken.get_weights())


def behind():
    """An optimizer whose deferred state for `b` has missed two steps, and its variables."""
    first, second = (tf_optim.SGD(1, use_ema=True, ema_momentum=0.5) for _ in range(2))
    a, b = named("a", 0.0), named("b", 0.0)
    train(first, [a, b], [[1.0, 8.0]] * 2)  # b is -16, and its average -12
    b.trainable = False
    second.set_weights(first.get_weights())
    train(second, [a], [[1.0]] * 2)
    return second, a, b


def test_a_plain_list_keeps_the_missed_steps():
    source, a, b = behind()
    optimizer = tf_optim.SGD(1, use_ema=True, ema_momentum=0.5)
    optimizer.build([a, b])
    optimizer.set_weights(list(source.get_weights()))
    optimizer.finalize_variable_values([b])
    assert b.numpy() == -15


def test_so_does_one_that_is_taken_after_the_variable_has_returned():
    source, a, b = behind()
    b.trainable, optimizer = True, tf_optim.SGD(1, use_ema=True, ema_momentum=0.5)
    for each in (source, optimizer):
        each.build([a, b])
    optimizer.set_weights(list(source.get_weights()))
    optimizer.finalize_variable_values([b])
    assert b.numpy() == -15


@pytest.mark.parametrize("line", range(12, 20))
def test_an_interrupt_while_they_are_made_up_for_repeats_none(line):
    optimizer, _, b = behind()
    with pytest.raises(KeyboardInterrupt), interrupt_at(line, [frozen_state]):
        optimizer.finalize_variable_values([b])
    optimizer.finalize_variable_values([b])
    assert b.numpy() == -15


@pytest.mark.full
@pytest.mark.parametrize("weights_first", [True, False])
def test_restoring_under_a_live_trace_makes_up_for_them_at_once(weights_first):
    source, a, b = behind()
    optimizer = tf_optim.SGD(1, use_ema=True, ema_momentum=0.5)
    optimizer.build([a, b])
    step = tf.function(lambda: optimizer.apply([1.0], [a])).get_concrete_function()
    if not weights_first:
        b.assign(0.0)
        with pytest.warns(UserWarning, match="does not hold the saved weights yet"):
            optimizer.set_weights(source.get_weights())
        b.assign(-16.0)
    optimizer.set_weights(source.get_weights())
    step()
    optimizer.finalize_variable_values([b])
    assert b.numpy() == -15.5


@pytest.mark.full
def test_building_for_a_frozen_variable_after_the_step_was_traced_warns():
    optimizer, a, b = behind()
    step = tf.function(lambda: optimizer.apply([1.0], [a]))
    step()
    with pytest.warns(UserWarning, match="traced before the optimizer knew the frozen b"):
        optimizer.build([a, b])


def test_a_factory_s_optimizer_swaps_in_the_average_of_a_layer_that_was_just_unfrozen():
    def averages(resume):
        model = saved_runs.new_net()
        advance(compiled(model, tf_optim.create_optimizer(model, "sgd", 0.1, use_ema=True)), 0, 2)
        model.hidden.trainable, saved = False, model.optimizer.get_weights()
        if resume:
            compiled(
                model, tf_optim.create_optimizer(model, "sgd", 0.1, use_ema=True)
            ).optimizer.set_weights(saved)
        advance(model, 2, 4)
        model.hidden.trainable = True
        with model.optimizer.averaged_weights():
            return model.get_weights()

    assert_same(averages(resume=True), averages(resume=False))


def test_the_average_never_overwrites_a_frozen_variable():
    optimizer, a, b = OPTIMIZERS["overwrite"](), named("a", 0.0), named("b", 0.0)
    train(optimizer, [a, b], [[1.0, 1.0]] * 2)
    b.trainable = False
    b.assign(5.0)
    train(optimizer, [a], [[1.0]] * 4)
    assert b.numpy() == 5


@pytest.mark.parametrize(("frozen", "expected"), [(False, [1, 9, 9, 3]), (True, [1, 1, 1, 3])])
def test_an_overwritten_variable_s_value_never_reaches_the_next_accumulation(frozen, expected):
    optimizer, w, scale = (
        tf_optim.SGD(gradient_accumulation_steps=2),
        named("w", 0.0),
        named("scale", 1.0),
    )
    scale.overwrite_with_gradient, seen = True, []
    for value in (9.0, None, 2.0, 3.0):
        scale.trainable = not (frozen and value is None)
        optimizer.apply([1.0], [w]) if value is None else optimizer.apply([1.0, value], [w, scale])
        seen.append(scale.numpy())
    assert seen == expected


def test_many_missed_steps_are_made_up_for_in_a_few_threads(monkeypatch):
    optimizer, _, b = behind()
    optimizer.iterations.assign(2002)
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(start(thread)))
    optimizer.finalize_variable_values([b])
    assert b.numpy() == -16
    assert len(started) < 20
