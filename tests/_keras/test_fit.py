"""What `compile` and `fit` tell an optimizer, and what they tell the user."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, compiled, fit, seeded, small_data, small_model

import tf_optim

pytestmark = [
    pytest.mark.core,
    pytest.mark.filterwarnings("error::UserWarning", "ignore:Your input ran out of data"),
]


def interrupt(*_):
    raise KeyboardInterrupt


def attention_model():
    ids = keras.Input((4,), dtype="int32")
    x = keras.layers.Embedding(10, 8, name="table")(ids)
    x = keras.layers.MultiHeadAttention(2, 4, name="attention")(x, x)
    x = keras.layers.DepthwiseConv1D(3, padding="same", name="depthwise")(x)
    return seeded(keras.Model(ids, keras.layers.Dense(10, name="last")(x)))


def test_a_class_in_compile_knows_what_the_factory_knows():
    models = attention_model(), attention_model()
    compiled(models[0], tf_optim.Muon(0.02, weight_decay=0.1))
    compiled(
        models[1], tf_optim.create_optimizer(models[1], "muon", 0.02, 0.1, filter_bias_and_bn=False)
    )
    plan = {line["path"]: line for line in models[0].optimizer.plan()}
    assert plan["last/kernel"]["kind"] == "head"
    assert plan["attention/attention_output/kernel"]["matrix"] == (1, 8, 8)
    assert {line["weight_decay"] for line in plan.values()} == {0.1}
    for model in models:
        fit(model, data=(np.arange(32).reshape(8, 4) % 10, np.ones((8, 4, 10))))
    assert_same(*(model.get_weights() for model in models))


def test_a_model_that_is_built_by_fit_is_read_then():
    model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3), keras.layers.Dense(1)])
    fit(compiled(model, tf_optim.Muon()))
    assert [line["kind"] for line in model.optimizer.plan()[::2]] == ["kernel", "kernel", "head"]


def test_a_compiled_optimizer_may_train_variables_outside_the_model():
    outside = keras.Variable(1.0, name="temperature")
    optimizer = tf_optim.SGD(0.0, groups=[{"params": [outside], "lr": 0.5}])
    compiled(small_model(), optimizer)
    optimizer.apply([1.0], [outside])
    assert float(outside) == 0.5


def test_the_config_of_a_compiled_optimizer_serves_another_model():
    fit(model := compiled(small_model(), tf_optim.Muon()))
    other = compiled(attention_model(), tf_optim.Muon.from_config(model.optimizer.get_config()))
    assert {line["path"]: line["kind"] for line in other.optimizer.plan()}["last/kernel"] == "head"


def test_reset_state_forgets_the_rates_of_callbacks():
    model = compiled(small_model(), tf_optim.SGD(0.1))
    fit(model, 4, callbacks=[keras.callbacks.ReduceLROnPlateau("loss", 0.1, 1, min_delta=1e9)])
    assert float(model.optimizer.learning_rate) == pytest.approx(1e-4)
    model.optimizer.reset_state()
    assert float(model.optimizer.learning_rate) == 0.1
    model.optimizer.learning_rate = 0.3
    model.optimizer.reset_state()
    assert float(model.optimizer.learning_rate) == 0.3


def test_an_interrupt_turns_the_monitor_off():
    model = compiled(small_model(), tf_optim.SGD(0.1))
    callbacks = [
        tf_optim.callbacks.OptimizerMonitor(),
        keras.callbacks.LambdaCallback(on_epoch_end=interrupt),
    ]
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=callbacks)
    fit(model)
    assert model.optimizer.monitor_logs() == {}


def test_a_fit_that_is_shorter_than_an_accumulation_warns():
    model = compiled(small_model(), tf_optim.SGD(gradient_accumulation_steps=4))
    with pytest.warns(
        UserWarning, match="`gradient_accumulation_steps` is 4, and it had only 3 batches"
    ):
        fit(model, data=small_data(12))
    fit(model, data=small_data(12))
    assert int(model.optimizer.iterations) == 1


@pytest.mark.grid
@pytest.mark.parametrize("knows_its_length", [True, False])
def test_a_schedule_that_is_written_in_updates_warns(knows_its_length):
    def run(decay_steps):
        rate = keras.optimizers.schedules.CosineDecay(0.1, decay_steps)
        data = tf.data.Dataset.from_tensor_slices(small_data()).batch(4)
        data = data if knows_its_length else data.filter(lambda x, y: True)
        compiled(small_model(), tf_optim.SGD(rate, gradient_accumulation_steps=4)).fit(
            data, epochs=4, shuffle=False, verbose=0
        )

    with pytest.warns(UserWarning, match=r"last value, 0, by batch 5 of 16.*counts batches"):
        run(4)
    run(16)


@pytest.mark.grid
@pytest.mark.whole_step
@pytest.mark.parametrize(("column", "name"), [(1, "items"), (0, "users")])
def test_under_xla_the_error_names_the_table_although_later_batches_are_sound(column, name):
    ids = keras.Input((2,), dtype="int32")
    users = keras.layers.Embedding(5, 2, name="users")(ids[:, 0])
    items = keras.layers.Embedding(9, 2, name="items")(ids[:, 1])
    model = keras.Model(ids, users * items)
    model.compile(tf_optim.Adam(), "mse", jit_compile=True)
    x = np.int32([[4, 8]] * 6)
    x[0, column] += 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name}/embeddings"):
        model.fit(x, np.ones((6, 2)), batch_size=2, shuffle=False, verbose=0)


@pytest.mark.whole_step
def test_an_id_out_of_range_under_xla_raises_before_the_checkpoint(tmp_path):
    model = keras.Sequential(
        [keras.Input((1,), dtype="int32"), keras.layers.Embedding(4, 3, name="table")]
    )
    compiled(model, tf_optim.Adam(), jit_compile=True)
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "m.keras"))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="table/embeddings listed a row out of range"
    ):
        fit(model, 3, (np.array([[0], [4]]), np.ones((2, 1, 3))), callbacks=[checkpoint])
    assert int(model.optimizer.iterations) == 1
    assert not list(tmp_path.iterdir())
    fit(model, 1, (np.array([[0], [3]]), np.ones((2, 1, 3))))


def test_lora_factors_that_were_loaded_as_zeros_warn_with_the_way_out(tmp_path):
    def new():
        model = small_model()
        model.layers[0].enable_lora(2)
        return compiled(model, tf_optim.Adam(0.05))

    fit(model := new())
    model.save_weights(tmp_path / "m.weights.h5")
    model = new()
    model.load_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match=r"Both LoRA factors.*tf.train.Checkpoint.*lora_kernel_a"):
        fit(model)
    model.load_weights(tmp_path / "m.weights.h5")
    factor = model.layers[0].lora_kernel_a
    factor.assign(keras.initializers.HeUniform(0)(factor.shape))
    model.optimizer.reset_state()
    fit(model)
    assert model.layers[0].lora_kernel_b.numpy().all()
