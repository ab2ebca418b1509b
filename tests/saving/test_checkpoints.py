"""Every option of `tf.train.Checkpoint`, and saving while Python exits."""

import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_same,
    compiled,
    fit,
    make_gradients,
    run_python,
    small_model,
    train,
    values,
)

import tf_optim

pytestmark = pytest.mark.core

STEPS = make_gradients(8)
OPTIONS = {
    "async": {"enable_async": True},
    "small_shards": {
        "experimental_sharding_callback": tf.train.experimental.MaxShardSizePolicy(40)
    },
    "async_shards": {
        "enable_async": True,
        "experimental_sharding_callback": tf.train.experimental.MaxShardSizePolicy(99),
    },
    "io_device": {"experimental_io_device": "/job:localhost"},
    "callbacks": {"experimental_write_callbacks": [lambda: None]},
}


def new_run():
    inner = tf_optim.Adam(0.1, state_dtype="bfloat16", use_ema=True)
    variables = [tf.Variable(tf.ones((6, 3)), name="kernel"), tf.Variable(tf.ones(3), name="bias")]
    return tf.train.Checkpoint(
        optimizer=tf_optim.LossScaleOptimizer(inner, 4.0, 3), weights=variables
    )


def advance(run, start, stop):
    """The bias joins at step 3."""
    for step in range(start, stop):
        count = 1 if step < 3 else 2
        train(run.optimizer, run.weights[:count], [STEPS[step][:count]])
    return [*values(run.weights), *run.optimizer.get_weights()]


@pytest.mark.grid
@pytest.mark.parametrize("kind", OPTIONS)
def test_each_of_a_manager_s_checkpoints_resumes(kind, tmp_path):
    run, options, paths = new_run(), tf.train.CheckpointOptions(**OPTIONS[kind]), {}
    manager = tf.train.CheckpointManager(run, tmp_path, None)
    for step in range(0, 8, 2):  # the first is of an unbuilt optimizer
        paths[step] = manager.save(step, options=options)
        expected = advance(run, step, step + 2)
    manager.sync()
    for step, path in paths.items():
        resumed = new_run()
        resumed.restore(path, options).assert_consumed()
        assert int(resumed.optimizer.iterations) == step
        assert_same(advance(resumed, step, 8), expected)


def test_an_asynchronous_checkpoint_holds_the_state_at_the_call(tmp_path):
    optimizer, w = tf_optim.SGD(1.0, momentum=0.5), tf.Variable(tf.zeros(1 << 20))
    checkpoint, paths = tf.train.Checkpoint(optimizer=optimizer), []
    for _ in range(3):
        optimizer.apply([tf.ones_like(w)], [w])
        paths.append(
            checkpoint.save(str(tmp_path / "c"), tf.train.CheckpointOptions(enable_async=True))
        )
    optimizer.apply([tf.ones_like(w)], [w])
    checkpoint.sync()
    for path, momentum in zip(paths, (-1, -1.5, -1.75), strict=True):
        tf.train.Checkpoint(optimizer=optimizer).restore(path).expect_partial()
        assert (optimizer.variables[2].numpy() == momentum).all()


def test_writing_inside_a_function(tmp_path):
    run, resumed = new_run(), new_run()
    advance(run, 0, 4)
    write = tf.function(lambda: run.write(str(tmp_path / "c")))
    write()
    advance(run, 4, 6)
    resumed.read(write().numpy().decode()).assert_consumed()
    assert_same(advance(resumed, 6, 8), advance(run, 6, 8))


def test_a_save_after_a_failed_restore_holds_the_state(tmp_path):
    run, resumed = new_run(), new_run()
    advance(run, 0, 4)
    path = run.write(str(tmp_path / "damaged"))
    (tmp_path / "damaged.data-00000-of-00001").write_bytes(
        (tmp_path / "damaged.data-00000-of-00001").read_bytes()[::-1]
    )
    with pytest.raises(tf.errors.OpError):
        run.read(path)
    resumed.read(run.write(str(tmp_path / "c")))
    assert_same(advance(resumed, 4, 8), advance(run, 4, 8))


def test_a_checkpoint_of_the_list_of_variables(tmp_path):
    run, resumed = new_run(), new_run()
    advance(run, 0, 5)
    resumed.optimizer.build(resumed.weights)
    path = tf.train.Checkpoint(all=[*run.weights, *run.optimizer.variables]).write(
        str(tmp_path / "c")
    )
    tf.train.Checkpoint(all=[*resumed.weights, *resumed.optimizer.variables]).read(
        path
    ).assert_consumed()
    assert_same(advance(resumed, 5, 8), advance(run, 5, 8))


def test_sharded_weights_files(tmp_path):
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 11):
        pytest.skip("Keras cannot shard weights yet")
    models = [compiled(small_model(), tf_optim.Adam(0.1)) for _ in range(2)]
    fit(models[0])
    models[0].save_weights(tmp_path / "m.weights.json", max_shard_size=1700 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 1
    models[1].load_weights(tmp_path / "m.weights.json")
    assert_same(*(each.optimizer.get_weights() for each in models))


@pytest.mark.full
def test_saving_at_exit_and_from_a_thread_that_outlives_the_main_one(tmp_path):
    script = """
        import atexit, threading, numpy as np, tensorflow as tf, tf_optim
        from helpers import compiled, fit, small_model
        model = compiled(small_model(), tf_optim.LossScaleOptimizer(tf_optim.Adam(use_ema=True)))
        fit(model)
        np.savez("expected", *model.optimizer.get_weights())
        def save(name):
            model.save(f"{name}.keras")
            tf.train.Checkpoint(optimizer=model.optimizer).write(name)
        atexit.register(save, "at_exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), save("late"))).start()
    """
    assert "Error" not in run_python("-c", textwrap.dedent(script), cwd=tmp_path)
    for name in ("at_exit", "late"):
        optimizer = keras.saving.load_model(tmp_path / f"{name}.keras").optimizer
        assert_same(optimizer.get_weights(), np.load(tmp_path / "expected.npz").values())
        optimizer.reset_state()
        tf.train.Checkpoint(optimizer=optimizer).read(str(tmp_path / name))
        assert_same(optimizer.get_weights(), np.load(tmp_path / "expected.npz").values())
