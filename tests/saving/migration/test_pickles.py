"""Whatever a program could pickle with a release opens with its values.

`make_pickles.py` wrote the files.
"""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import TESTS, assert_close, compiled, fit, run_python, small_model

import tf_optim

pytestmark = pytest.mark.core
PICKLES = sorted((TESTS / "data").glob("pickles_format_*/*.pickle"))


def opened(name):
    return pickle.loads((TESTS / "data" / f"{name}.pickle").read_bytes())[0]


@pytest.mark.parametrize(
    "path",
    [
        path
        for path in PICKLES
        if "variables" in path.stem or path.stem in ("iterations", "learning_rate")
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_pickled_variables_have_their_values_and_can_be_assigned(path):
    saved, values = pickle.loads(path.read_bytes())
    variables = saved if isinstance(saved, list) else [saved]
    assert len(variables) == len(values) > 0
    for variable, value in zip(variables, values, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
        variable.assign(np.ones_like(value))
        np.testing.assert_array_equal(variable.numpy(), np.ones_like(value))


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("pickles_format_1/listed_rate", 0.0625),
        ("pickles_format_2/listed_rate", 0.0625),
        ("pickles_format_2/variable_rate", 0.25),
        ("pickles_format_3/listed_rate", 0.0625),
        ("pickles_format_3/variable_rate", 0.25),
    ],
)
def test_a_pickled_optimizer_has_its_rate_and_moments(name, rate):
    optimizer = opened(name)
    table = keras.Variable(np.ones((6, 3), "float32"), name="embeddings")
    optimizer.build([table])
    # Rows 1, 4 and 2 had the gradients 0.5, 2 and 1, in that order.
    momentum = 0.1 * np.float32([0, 0.5 * 0.81, 1, 0, 2 * 0.9, 0])
    assert_close([optimizer.get_state(table)["momentum"][:, 0]], [momentum])
    assert (int(optimizer.iterations), float(tf.convert_to_tensor(optimizer.learning_rate))) == (
        3,
        rate,
    )


@pytest.mark.parametrize("folder", ["pickles_format_1", "pickles_format_2", "pickles_format_3"])
def test_pickled_callbacks_work_in_fit(folder):
    callbacks = [opened(f"{folder}/averaged_weights"), opened(f"{folder}/monitor")]
    history = fit(compiled(small_model(), tf_optim.Adam(use_ema=True)), callbacks=callbacks).history
    assert np.isfinite(history["default/gradient_norm"]).all()


def test_pickles_name_modules_that_still_exist():
    for module, name in (("saving.weights", "Weights"), ("rate_finder", "RangeTest")):
        assert pickle.loads(f"ctf_optim.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.full
def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package():
    for name in ("pickles_format_1/iterations", "pickles_format_2/iterations"):
        code = (
            f"import pickle; print(pickle.load(open({str(TESTS / 'data' / name)!r} + '.pickle', "
            "'rb'))[0].numpy())"
        )
        assert run_python("-c", code).splitlines()[-1] == "3"


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("convert", "from_keras", tf_optim.from_keras),
        ("factory", "create_optimizer", tf_optim.create_optimizer),
        ("optimizer", "Optimizer", tf_optim.Optimizer),
        ("parameter_info", "MatrixView", tf_optim.rule.MatrixView),
        ("parameter_info", "ParameterInfo", tf_optim.rule.ParameterInfo),
    ],
)
def test_a_public_name_is_found_in_the_module_that_a_release_had_it_in(module, name, expected):
    assert pickle.loads(f"ctf_optim.{module}\n{name}\n.".encode()) is expected
