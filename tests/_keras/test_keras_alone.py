"""Importing tf_optim changes nothing for Keras's own optimizers, and Keras's tools work
with ours.
"""

import pickle

import keras
import numpy as np
import pytest
from helpers import SUPPORT, assert_close, compiled, run_python, small_data, small_model

import tf_optim

pytestmark = [pytest.mark.core, pytest.mark.full]


def test_keras_s_optimizers_train_save_load_and_pickle_as_without_the_import(tmp_path):
    results = []
    for modules in ([], ["tf_optim"]):
        (folder := tmp_path / str(len(modules))).mkdir()
        run_python(SUPPORT / "keras_alone.py", folder, *modules)
        results.append(dict(np.load(folder / "results.npz")))
    assert {name.split()[0] for name in results[0]} >= {"plain", "KerasTuner", "SciKeras"}
    np.testing.assert_equal(*results)


def test_keras_tuner_scores_and_keeps_the_weights_to_serve(tmp_path):
    import keras_tuner  # noqa: PLC0415  (only some of tox's environments have it)

    def build(hp):
        return compiled(small_model(), tf_optim.ScheduleFreeAdamW(hp.Choice("rate", [0.01, 0.05])))

    tuner = keras_tuner.GridSearch(build, "val_loss", directory=tmp_path)
    tuner.search(
        *small_data(),
        batch_size=4,
        epochs=2,
        shuffle=False,
        validation_data=small_data(),
        verbose=0,
    )
    expected = build(tuner.get_best_hyperparameters()[0])
    expected.fit(*small_data(), batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_close(tuner.get_best_models()[0].get_weights(), expected.get_weights())


def test_scikeras_fits_and_pickles():
    from scikeras.wrappers import KerasRegressor  # noqa: PLC0415

    predictions = []
    for library in (keras.optimizers, tf_optim):
        regressor = KerasRegressor(
            small_model, optimizer=library.Adam(0.05), loss="mse", shuffle=False, verbose=0
        )
        regressor = pickle.loads(pickle.dumps(regressor.fit(*small_data())))
        predictions.append([regressor.partial_fit(*small_data()).predict(small_data()[0])])
    assert_close(*predictions)
