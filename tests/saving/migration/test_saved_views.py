"""A run that release 0.1.0 saved goes on with the depths and matrix views that it had."""

import keras
import numpy as np
import pytest
import saved_runs
import view_runs
from helpers import assert_close, assert_same, fit, values
from view_runs import FOLDER, advance, new_model

import tf_optim

ROUTES = (*saved_runs.ROUTES, "plain_list")
CASES = [(kind, route) for kind in ("soap", "muon") for route in ROUTES]
CASES += [("layer_decay", "keras"), ("layer_decay", "pickle"), ("scaled", "weights")]
pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error::UserWarning")]


def load(kind, folder, route):
    model = new_model(kind)
    if kind == "scaled":  # Keras's wrapper loads nothing otherwise
        model.optimizer.build(model.trainable_variables)
    if route != "plain_list":
        return saved_runs.read(model, folder, route)
    model.set_weights(list(np.load(folder / "weights.npz").values()))
    model.optimizer.build(model.trainable_variables)
    model.optimizer.set_weights(list(np.load(folder / "list.npz").values()))
    return model


def views(model):
    return {
        line["path"].split("/")[0]: line["matrix"]
        for line in model.optimizer.plan()
        if len(line["shape"]) > 1
    }


@pytest.mark.grid
@pytest.mark.parametrize(("kind", "route"), CASES)
def test_a_released_run_ends_as_it_did_under_the_release(kind, route, tmp_path):
    if route == "keras" and "input_axes" not in keras.initializers.GlorotUniform().get_config():
        pytest.skip("this Keras cannot read the layers of a model that a later Keras has saved")
    model = load(kind, FOLDER / kind, route)
    view_runs.save(model, tmp_path / "again")
    for each in (model, load(kind, tmp_path / "again", route)):
        assert_close(
            advance(each, 1),
            saved_runs.expected_ending(FOLDER / kind),
            1e-4 if kind == "soap" else 1e-5,
        )


def test_a_new_run_has_the_corrected_views():
    corrected = {
        "b": None,
        "a": (1, 2, 4),
        "c": (1, 4, 6),
        "d": (1, 12, 3),
        "e": (1, 3, 3),
        "f": (1, 3, 3),
    }
    released = {
        "b": (1, 3, 4),
        "a": (1, 8, 1),
        "c": (1, 8, 3),
        "d": (1, 6, 6),
        "e": (1, 3, 3),
        "f": None,
    }
    assert views(new_model("muon")) == corrected
    assert views(load("muon", FOLDER / "muon", "weights")) == released


@pytest.mark.grid
@pytest.mark.parametrize("route", ["checkpoint", "deferred", "list"])
def test_an_optimizer_without_the_model_takes_the_saved_views(route, tmp_path):
    model, bare = new_model("soap"), new_model("soap")
    model.compile(tf_optim.create_optimizer(model, "soap", 1e-3), "mse")
    advance(model, 0)
    view_runs.save(model, tmp_path / "run")
    bare.compile(tf_optim.Soap(1e-3), "mse")
    assert_same(advance(saved_runs.read(bare, tmp_path / "run", route), 1), advance(model, 1))


@pytest.mark.full
def test_a_traced_step_cannot_change_its_views_and_says_so():
    model, data = new_model("soap"), (np.ones((4, 3, 4)), np.ones((4, 3, 3)))
    fit(model, data=data)
    before, path = values(model.optimizer.variables), FOLDER / "soap" / "model.weights.h5"
    with pytest.raises(
        ValueError, match=r"another matrix view of .* after another `model.compile`"
    ):
        model.load_weights(path)
    assert_same(values(model.optimizer.variables), before)
    model.compile(model.optimizer, "mse")
    model.load_weights(path)
    assert_close(advance(model, 1), saved_runs.expected_ending(FOLDER / "soap"), 1e-4)
