"""Runs that go on in another process, or in another version."""

import signal
import textwrap

import keras
import numpy as np
import pytest
import saved_runs
import tensorflow as tf
from helpers import (
    SUPPORT,
    TESTS,
    assert_close,
    assert_same,
    compiled,
    fit,
    run_python,
    small_data,
    small_model,
)
from problems import backed_up_fit

import tf_optim
from tf_optim._utils.versions import FORMAT_VERSION

pytestmark = pytest.mark.core

FIXTURES = sorted((TESTS / "data").glob("format_*/*"))


@pytest.mark.full
def test_every_route_resumes_bit_for_bit_in_a_new_process(tmp_path):
    kinds = ("everything", "scaled", "mixed", "Prodigy", "Soap", "catch_up")
    for kind in kinds:
        saved_runs.save(kind, tmp_path / kind)
    output = run_python(saved_runs.__file__, tmp_path, *kinds)
    assert output.count("resumed") == len(kinds) * len(saved_runs.ROUTES)


def test_every_format_version_has_fixtures():
    assert {folder.parent.name for folder in FIXTURES} == {
        f"format_{i + 1}" for i in range(FORMAT_VERSION)
    }


@pytest.mark.grid
@pytest.mark.parametrize("route", saved_runs.ROUTES)
@pytest.mark.parametrize(
    "folder", FIXTURES, ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)
def test_files_of_every_format_version_resume(folder, route):
    # Another processor may round differently, and one stochastic rounding of the state then falls
    # otherwise.
    tolerance = 1e-3 if folder.name in ("everything", "int8") else 1e-5
    assert_close(
        saved_runs.ending(saved_runs.load(folder.name, folder, route)),
        saved_runs.expected_ending(folder),
        tolerance,
    )


@pytest.mark.full
def test_files_that_the_first_release_saved_with_users_classes_resume():
    assert (
        run_python(SUPPORT / "users_classes.py", TESTS / "data" / "users_format_1").count("resumed")
        == 24
    )


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_weights(tmp_path):
    script = f"""
        import os, signal, keras, problems
        def kill(batch, logs):
            if callback.model.optimizer.iterations >= 3:
                os.kill(os.getpid(), signal.SIGKILL)
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=kill)
        problems.backed_up_fit({str(tmp_path / "killed")!r}, [callback])
    """
    run_python("-c", textwrap.dedent(script), expect=-signal.SIGKILL)
    assert (tmp_path / "killed" / "latest.weights.h5").exists()
    assert_same(backed_up_fit(tmp_path / "killed"), backed_up_fit(tmp_path / "unbroken"))


class Trainer(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.ones((6, 3)))
        self.optimizer = tf_optim.LossScaleOptimizer(
            tf_optim.AdamW(0.1, lazy=True, global_clipnorm=1.0), 4.0, 2
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(self, ids):
        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(tf.reduce_sum(tf.gather(self.w, ids) ** 2))
        self.optimizer.apply(tape.gradient(loss, [self.w]), [self.w])
        return self.w.read_value()


@pytest.mark.full
def test_saved_models_serve_and_train_without_tf_optim(tmp_path):
    model, x = (
        compiled(small_model(), tf_optim.Adam(0.05, use_ema=True, ema_momentum=0.5)),
        small_data()[0],
    )
    fit(model)
    model.export(str(tmp_path / "serve"), verbose=False)
    saved = dict(tf.train.list_variables(str(tmp_path / "serve" / "variables" / "variables")))
    # Keras lists them twice.
    assert sum(np.prod(shape) for shape in saved.values() if shape) <= 2 * model.count_params()
    assert not [name for name in saved if "optimizer" in name]
    trainer = Trainer()
    trainer.step([0, 1, 1])
    tf.saved_model.save(trainer, str(tmp_path / "train"))
    script = f"""
        import sys
        sys.modules["tf_optim"] = None
        import numpy as np, tensorflow as tf
        served, trainer = tf.saved_model.load("serve"), tf.saved_model.load("train")
        steps = [trainer.step(tf.constant([1, 2])) for _ in range(3)]
        np.savez("results", served.serve(np.float32({x.tolist()})), steps[-1])
    """
    run_python("-c", textwrap.dedent(script), cwd=tmp_path)
    steps = [trainer.step([1, 2]) for _ in range(3)]
    assert_close(np.load(tmp_path / "results.npz").values(), [model(x), steps[-1]], 1e-6)


@pytest.mark.filterwarnings("error:Loading the optimizer")
def test_a_backup_brings_back_a_callback_s_rate_without_a_warning(tmp_path):
    def stop(epoch, logs):
        model.optimizer.learning_rate = 0.25
        if epoch == 1:
            raise KeyboardInterrupt

    model = compiled(small_model(), tf_optim.SGD(0.5))
    backup = keras.callbacks.BackupAndRestore(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        fit(model, 2, callbacks=[backup, keras.callbacks.LambdaCallback(on_epoch_begin=stop)])
    resumed = compiled(small_model(), tf_optim.SGD(0.5))
    fit(resumed, 2, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))])
    assert float(resumed.optimizer.learning_rate) == 0.25
