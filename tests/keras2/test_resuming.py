"""A run that is saved and loaded under Keras 2 goes on bit for bit."""

import copy
import pickle

import pytest
import tensorflow as tf
import tf_keras
from helpers import assert_close, assert_same, run_python
from keras2_models import OwnStep, ids_and_targets, table_model, train, trained
from keras2_runs import adam, new_model, schedules

from tf_optim import keras2


def scaled():
    return keras2.LossScaleOptimizer(keras2.Adam(0.01, state_dtype="int8"), dynamic_growth_steps=5)


def whole_model(name):
    def reload(model, create, folder):
        model.save(folder / name)
        return tf_keras.models.load_model(folder / name)

    return reload


def weights(name, method="save_weights"):
    def reload(model, create, folder):
        getattr(model, method)(folder / name)
        loaded = new_model(create)
        loaded.load_weights(folder / name)
        return loaded

    return reload


def checkpoint(model, create, folder):
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(folder / "checkpoint")
    loaded = new_model(create)
    tf.train.Checkpoint(model=loaded, optimizer=loaded.optimizer).restore(path).assert_consumed()
    return loaded


def before_compile(model, create, folder):
    model.save_weights(folder / "checkpoint")
    loaded = table_model()
    loaded.load_weights(folder / "checkpoint")
    loaded.compile(create(), "mse")
    return loaded


def pickled_optimizer(model, create, folder):
    loaded = table_model()
    loaded.set_weights(model.get_weights())
    loaded.compile(pickle.loads(pickle.dumps(model.optimizer)), "mse")
    return loaded


ROUTES = {
    ".keras": whole_model("model.keras"),
    "SavedModel": whole_model("saved"),
    ".h5": whole_model("model.h5"),
    "save_weights": weights("checkpoint"),
    ".weights.h5": weights("model.weights.h5"),
    "weights of a SavedModel": weights("saved", "save"),
    "checkpoint": checkpoint,
    "before compile": before_compile,
    "deepcopy": lambda model, *_: copy.deepcopy(model),
    "pickle": pickled_optimizer,
}


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("create", [adam, scaled])
@pytest.mark.parametrize("route", ROUTES)
def test_a_run_resumes(route, create, tmp_path):
    model = trained(create())
    if (route, create) == (".h5", scaled):  # which holds no loss scale, as with Keras 2's wrapper
        model.optimizer._engine._scalars.assign({"step_counter": 0, "dynamic_scale": 2.0**15})
    loaded = ROUTES[route](model, create, tmp_path)
    for run in (model, loaded):
        train(run)
    assert_same(loaded.get_weights(), model.get_weights())
    assert_same(loaded.optimizer.get_weights()[:-1], model.optimizer.get_weights()[:-1])
    assert getattr(loaded.optimizer, "loss_scale", 0) == getattr(model.optimizer, "loss_scale", 0)


@pytest.mark.parametrize("name", ["checkpoint", "model.weights.h5"])
def test_state_moves_into_and_out_of_a_wrapper(name, tmp_path):
    def plain():
        return keras2.Adam(0.01, state_dtype="int8")

    for source, target in ((scaled, plain), (plain, scaled)):
        model = trained(source())
        loaded = weights(name)(model, target, tmp_path)
        for run in (model, loaded):
            train(run)
        assert_close(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "saved", "checkpoint"])
def test_a_checkpoint_within_an_epoch_has_finished_weights(name, tmp_path):
    def run(optimizer, folder):
        only_weights = name == "checkpoint"
        saving = tf_keras.callbacks.ModelCheckpoint(
            str(folder / name), save_freq=10, save_weights_only=only_weights
        )
        folder.mkdir()
        model = trained(optimizer, callbacks=[saving])
        saved = table_model()
        saved.load_weights(folder / name)
        return saved.get_weights() + model.get_weights()

    ours = run(keras2.Adam(0.01, catch_up=True), tmp_path / "ours")
    assert_close(ours, run(tf_keras.optimizers.Adam(0.01), tmp_path / "theirs"))


def test_backup_and_restore_of_a_model_that_is_not_built(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def run(*others):
        backup = tf_keras.callbacks.BackupAndRestore(str(tmp_path))
        return trained(keras2.Adam(0.01, catch_up=True), 3, OwnStep(), callbacks=[backup, *others])

    with pytest.raises(KeyboardInterrupt):
        run(tf_keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    resumed = run()
    assert resumed.history.epoch == [2]
    assert_close(resumed.get_weights(), run().get_weights(), 1e-6)


def test_a_new_process_loads_a_keras_file_without_an_import(tmp_path):
    trained(adam()).save(tmp_path / "model.keras")
    program = "import tf_keras; model = tf_keras.models.load_model('model.keras')\n"
    program += "print(int(model.optimizer.iterations))"
    assert run_python("-c", program, cwd=tmp_path).split()[-1] == "16"


class Halving(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.5 ** tf.cast(step, tf.float32)

    def get_config(self):
        return {}


def test_configs():
    config = keras2.Adam(Halving()).get_config()
    with pytest.raises(ValueError, match=r"Halving.*custom_objects"):
        keras2.Adam.from_config(config)
    assert isinstance(keras2.Adam.from_config(config, {"Halving": Halving})._learning_rate, Halving)

    theirs = tf_keras.optimizers.Adam(schedules.ExponentialDecay(0.5, 1, 0.5), 0.8)
    ours = keras2.Adam.from_config(theirs.get_config())
    ours.iterations.assign(2)
    assert (float(ours.lr), ours.beta_1) == (0.125, 0.8)


def test_an_export_holds_the_optimizer_only_with_its_step(tmp_path):
    model = trained(keras2.Adam(0.01, catch_up=True))
    ids, targets = map(tf.constant, ids_and_targets(4))
    model.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    assert_close([served.serve(ids)], [model(ids)])
    stored = tf.train.list_variables(str(tmp_path / "served/variables/variables"))
    assert [name for name, _ in stored if "optimizer" in name] == []

    trainer = tf.Module()
    trainer.model = model
    trainer.step = tf.function(lambda: model.train_step((ids, targets))["loss"], input_signature=[])
    tf.saved_model.save(trainer, tmp_path / "trainer")
    loaded = tf.saved_model.load(tmp_path / "trainer")
    for run in (trainer, loaded):
        run.step()
    assert_close(loaded.model.variables[:7], model.get_weights())


class Counting(keras2.SGD):
    """Written as Keras 2's guide shows."""

    calls = 0

    def __init__(self):
        super().__init__(0.01)
        self.seen = tf.Variable(0.0)

    def build(self, var_list):
        super().build(var_list)
        self._last = self.add_variable_from_reference(var_list[-1], "last")

    def apply_gradients(self, pairs, **options):
        pairs = list(pairs)
        self.calls += 1
        self.seen.assign_add(1.0)
        result = super().apply_gradients(pairs, **options)
        self._last.assign(pairs[-1][0])
        return result


@pytest.mark.parametrize("create", [Counting, lambda: keras2.LossScaleOptimizer(Counting())])
def test_a_subclass_s_variables_and_attributes(create, tmp_path):
    model = trained(create())
    loaded = weights("checkpoint")(model, create, tmp_path)
    for run in (model, loaded):
        train(run)
    first, second = (getattr(x.optimizer, "inner_optimizer", x.optimizer) for x in (model, loaded))
    assert first.calls > 0
    assert float(second.seen) == 32
    assert_same([second._last], [first._last])


def test_a_model_that_reads_the_step_count_can_be_saved(tmp_path):
    class Annealed(OwnStep):
        def call(self, ids):
            steps = tf.cast(self.optimizer.iterations, "float32")
            return steps * self.out(tf.reduce_sum(self.items(ids), 1))

    model = trained(keras2.Adam(), model=Annealed())
    tf.saved_model.save(model, tmp_path)
    ids, _ = ids_and_targets(4)
    assert_close([tf.saved_model.load(tmp_path)(ids)], [model(ids)])


@pytest.mark.parametrize("route", [".keras", "checkpoint", "SavedModel", "pickle"])
def test_lbfgs_takes_an_epoch_for_the_whole_loss_and_resumes(route, tmp_path):
    ids, targets = ids_and_targets()
    expected = table_model()
    keras2.LBFGS().minimize(
        lambda: tf.reduce_mean((expected(ids) - targets) ** 2), expected, 5, verbose=False
    )
    model = trained(keras2.LBFGS(), 3)
    loaded = ROUTES[route](model, keras2.LBFGS, tmp_path)
    for run in (model, loaded):
        train(run, 2)
        assert_close(run.get_weights(), expected.get_weights())


def test_lbfgs_resumes_from_a_backup_in_the_middle_of_an_epoch(tmp_path):
    class Stop(tf_keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 4:
                raise KeyboardInterrupt

    def fit(*callbacks):
        model = new_model(keras2.LBFGS)
        backup = tf_keras.callbacks.BackupAndRestore(str(tmp_path), save_freq=3)
        options = {"batch_size": len(ids) // 4, "epochs": 10, "shuffle": True, "verbose": 0}
        return model.fit(ids, targets, callbacks=[backup, *callbacks], **options).history["loss"]

    ids, targets = ids_and_targets()
    with pytest.raises(KeyboardInterrupt):
        fit(Stop())
    losses = fit()
    assert len(losses) < 10
    assert losses[-1] < losses[0]
