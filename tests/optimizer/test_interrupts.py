"""Ctrl-C at any line of a build, a load or a swap of averaged weights: a retry equals the unbroken
run.
"""

import copy
import itertools
import os
import signal
import threading

import numpy as np
import pytest
from helpers import assert_same, interrupt_at, make_gradients, make_variables, named, train, values

import tf_optim
from tf_optim._runtime import evaluation
from tf_optim._state import added, optimizer_state, parameter_state, settings
from tf_optim._state import variables as state_variables
from tf_optim._utils import scopes
from tf_optim.optimizer import base, building, subclassing
from tf_optim.saving import loader, saver

pytestmark = pytest.mark.core

GROUPS = [{"params": "*/bias", "optimizer": "Adagrad", "lr": 0.3}]
STEPS = make_gradients(4)
# The modules that change an optimizer. The others compute values, so an interrupt there is one at
# their caller's line.
CHANGING = (
    added,
    base,
    building,
    evaluation,
    loader,
    optimizer_state,
    parameter_state,
    saver,
    scopes,
    settings,
    state_variables,
    subclassing,
)


class Counting(tf_optim.Adam):
    def build(self, variables):
        if not self.built:
            super().build(variables)
            self.calls = self.add_variable((), name="calls")

    def apply(self, grads, trainable_variables=None):
        super().apply(grads, trainable_variables)
        self.calls.assign_add(1)


def new_optimizer(cls=Counting):
    average = {"use_ema": True, "ema_momentum": 0.5, "groups": GROUPS} if cls is Counting else {}
    return cls(0.1, name="own", **average)


def halfway(cls=Counting):
    """The bias has joined a step late."""
    optimizer, variables = new_optimizer(cls), make_variables()
    optimizer.attach_model(None, variables, filter_bias_and_bn=False, layer_decay=None, blocks=None)
    train(optimizer, variables[:1], [STEPS[0][:1]])
    train(optimizer, variables, STEPS[1:3])
    return optimizer, variables


def with_averages(cls):
    optimizer, variables = halfway(cls)
    before = values([*variables, *optimizer.variables])
    with optimizer.averaged_weights():
        averages = values(variables)
    return optimizer, variables, before, averages


def ending(optimizer, variables):
    return [*train(optimizer, variables, STEPS[3:]), *optimizer.get_weights()]


def at_every_line(prepare, act, check, stride):
    """Interrupts `act` at its first line, then at its second, and so on."""
    for count in itertools.count(0, stride):
        prepared = prepare()
        try:
            with interrupt_at(count, CHANGING):
                act(*prepared)
        except KeyboardInterrupt:
            check(*prepared)
        else:
            assert count > 30  # the interrupts did fire
            return


every_line = pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.slow)])


@pytest.mark.full
@every_line
def test_a_build_from_loaded_state(stride):
    source, trained = halfway()
    saved, source, expected = values(trained), copy.deepcopy(source), ending(source, trained)
    at_every_line(
        lambda: (
            copy.deepcopy(source),
            [named(v.path, x) for v, x in zip(trained, saved, strict=True)],
        ),
        lambda optimizer, variables: optimizer.build(variables),
        lambda optimizer, variables: assert_same(ending(optimizer, variables), expected),
        stride,
    )


@pytest.mark.grid
@every_line
@pytest.mark.parametrize("built", [False, True])
def test_a_load(built, stride):
    (source, trained), store = halfway(), {}
    source.save_own_variables(store)
    saved, expected = values(trained), ending(source, trained)

    def prepare():
        optimizer, variables = (
            new_optimizer(),
            [named(v.path, x) for v, x in zip(trained, saved, strict=True)],
        )
        if built:
            optimizer.build(variables)
        return optimizer, variables, optimizer.get_weights()

    (whole := prepare()[0]).load_own_variables(store)
    loaded = whole.get_weights()

    def check(optimizer, variables, before):
        now = [np.asarray(v).tolist() for v in optimizer.variables]
        if now not in ([x.tolist() for x in each] for each in (before, loaded)):
            with pytest.raises(RuntimeError, match="Load again"):
                optimizer.apply(STEPS[3], variables)
        optimizer.load_own_variables(store)
        assert_same(ending(optimizer, variables), expected)

    at_every_line(prepare, lambda optimizer, *_: optimizer.load_own_variables(store), check, stride)


@every_line
@pytest.mark.parametrize("cls", [Counting, tf_optim.ScheduleFreeAdamW])
def test_a_block_with_averaged_weights(cls, stride):
    optimizer, variables, before, averages = with_averages(cls)

    def act():
        with optimizer.averaged_weights():
            assert_same(values(variables), averages)

    at_every_line(
        tuple, act, lambda: assert_same(values([*variables, *optimizer.variables]), before), stride
    )


@every_line
@pytest.mark.parametrize("cls", [Counting, tf_optim.ScheduleFreeAdamW])
def test_swapping_in_and_out_by_separate_calls(cls, stride):
    optimizer, variables, before, averages = with_averages(cls)
    done = []

    def act():
        done.clear()
        done.append(optimizer.swap_in_averaged_weights())
        optimizer.use_training_weights()

    def check():
        if not done:
            optimizer.swap_in_averaged_weights()
            assert_same(values(variables), averages)
        optimizer.use_training_weights()
        assert_same(values([*variables, *optimizer.variables]), before)

    at_every_line(tuple, act, check, stride)


@pytest.fixture
def ctrl_c():
    """A background job ignores the signal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)
@pytest.mark.usefixtures("ctrl_c")
def test_a_real_ctrl_c_lets_a_load_finish_writing():
    source, optimizer, reads = halfway()[0], new_optimizer(), []
    optimizer.build(make_variables())

    class Store(dict):
        def __getitem__(self, name):
            reads.append(name)
            if name == "0.velocity" and reads.count(name) == 2:  # the first read only checks it
                os.kill(os.getpid(), signal.SIGINT)
            return super().__getitem__(name)

    source.save_own_variables(store := Store())
    with pytest.raises(KeyboardInterrupt):
        optimizer.load_own_variables(store)
    assert_same(optimizer.get_weights(), source.get_weights())


def test_a_refused_variable_leaves_the_others_unbuilt():
    optimizer, variables = tf_optim.Adam(0.1, groups=GROUPS), make_variables()
    before = values(optimizer.variables)
    with pytest.raises((TypeError, ValueError), match="counter"):
        optimizer.build([*variables, named("counter", 1, "int32")])
    assert not optimizer.built
    assert_same(values(optimizer.variables), before)
    steps = make_gradients(2)
    assert_same(
        train(optimizer, variables, steps),
        train(tf_optim.Adam(0.1, groups=GROUPS), make_variables(), steps),
    )
