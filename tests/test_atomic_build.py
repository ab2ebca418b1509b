"""A build that fails or is interrupted leaves nothing behind."""

import copy
import itertools

import pytest
from helpers import assert_same, interrupt_at, make_gradients, make_variables, named, train, values

import tf_optim

GROUPS = [{"params": "*/bias", "optimizer": "Adagrad", "lr": 0.3}]


def test_a_retry_after_an_interrupt_at_any_line_equals_the_unbroken_run():
    source, trained, steps = tf_optim.Adam(0.1, groups=GROUPS), make_variables(), make_gradients(3)
    saved = train(source, trained, steps[:2])
    source, expected = copy.deepcopy(source), train(source, trained, steps[2:])
    for count in itertools.count():
        optimizer, variables = copy.deepcopy(source), make_variables()
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)
        try:
            with interrupt_at(count, ("building.py", "loader.py", "optimizer_state.py")):
                optimizer.build(variables)
        except KeyboardInterrupt:
            assert_same(train(optimizer, variables, steps[2:]), expected)
        else:
            break
    assert count > 50  # the interrupts did fire


def test_a_refused_variable_leaves_the_others_unbuilt():
    optimizer, variables = tf_optim.Adam(0.1, groups=GROUPS), make_variables()
    before = values(optimizer.variables)
    with pytest.raises((TypeError, ValueError), match="counter"):
        optimizer.build([*variables, named("counter", 1, "int32")])
    assert not optimizer.built
    assert_same(values(optimizer.variables), before)
    steps = make_gradients(2)
    assert_same(train(optimizer, variables, steps), train(tf_optim.Adam(0.1, groups=GROUPS), make_variables(), steps))
