"""Trains, saves, loads and pickles with Keras's own optimizers: `keras_alone.py FOLDER [tf_optim]`.

It imports no helper, since those import tf_optim. The results go into FOLDER/results.npz.
"""

import importlib
import json
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

folder = Path(sys.argv[1])
for module in sys.argv[2:]:
    importlib.import_module(module)

import h5py  # noqa: E402
import keras  # noqa: E402
import keras_tuner  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from scikeras.wrappers import KerasRegressor  # noqa: E402

assert ("tf_optim" in sys.modules) == bool(sys.argv[2:])
X = np.random.default_rng(0).normal(size=(14, 3)).astype("f")
Y = X[:, :1] * X[:, 1:2]


@keras.saving.register_keras_serializable("tests")
class OwnCompile(keras.Sequential):
    def compile(self, optimizer, loss):
        super().compile(optimizer=optimizer, loss=loss, metrics=["mae"])


@keras.saving.register_keras_serializable("tests")
class OwnFit(keras.Sequential):
    def fit(self, x, y, **options):
        return super().fit(2 * x, y, **options)


def new_model(optimizer, kind=keras.Sequential, units=4):
    model = kind(
        [
            keras.Input((3,)),
            keras.layers.Dense(units, "tanh"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(1),
        ]
    )
    model.compile(optimizer, loss="mse")
    return model


def state(model):
    variables = getattr(getattr(model, "optimizer", None), "variables", [])
    return [*model.get_weights(), *(variable.numpy() for variable in variables)]


def run(optimizer, kind=keras.Sequential):
    model = new_model(optimizer, kind)
    history = model.fit(X, Y, batch_size=4, epochs=2, validation_split=0.25, verbose=0).history
    results = [*state(model), *history.values(), model.train_on_batch(X, Y)]
    model.save(folder / "m.keras")
    with (
        zipfile.ZipFile(folder / "m.keras") as archive,
        h5py.File(archive.open("model.weights.h5")) as file,
    ):
        file.visit(results.append)
        results.append(json.dumps(json.loads(archive.read("config.json"))["compile_config"]))
    for copy in (keras.saving.load_model(folder / "m.keras"), pickle.loads(pickle.dumps(model))):
        results += [copy.compiled, *state(copy)]
    other = new_model(type(optimizer).from_config(optimizer.get_config()), kind)
    tf.train.Checkpoint(other).read(
        tf.train.Checkpoint(model).write(str(folder / "c"))
    ).expect_partial()
    other.fit(X, Y, verbose=0)
    return [*results, type(model.optimizer).__module__, *state(other)]


def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    results = run(keras.optimizers.Adam())
    keras.mixed_precision.set_global_policy("float32")
    return results


def tuned():
    def build(hp):
        return new_model(keras.optimizers.Adam(hp.Choice("rate", [0.01, 0.1])))

    tuner = keras_tuner.GridSearch(build, "val_loss", seed=0, directory=folder)
    tuner.search(X, Y, epochs=2, validation_split=0.25, verbose=0)
    return [
        *state(tuner.get_best_models()[0]),
        *(trial.score for trial in tuner.oracle.get_best_trials(2)),
    ]


def wrapped():
    regressor = KerasRegressor(
        new_model(keras.optimizers.RMSprop()), epochs=2, random_state=0, verbose=0
    ).fit(X, Y)
    return [*state(regressor.model_), pickle.loads(pickle.dumps(regressor)).predict(X)]


RUNS = {
    "plain": lambda: run(keras.optimizers.AdamW(use_ema=True, gradient_accumulation_steps=2)),
    "own_compile": lambda: run(keras.optimizers.SGD(momentum=0.9), OwnCompile),
    "own_fit": lambda: run(keras.optimizers.Adam(), OwnFit),
    "mixed_precision": mixed_precision,
    "KerasTuner": tuned,
    "SciKeras": wrapped,
}
arrays = {}
for name, function in RUNS.items():
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        results = function()
    results += [str(warning.message) for warning in caught if warning.category is UserWarning]
    arrays.update({f"{name} {index}": value for index, value in enumerate(results)})
np.savez(folder / "results.npz", **arrays)
