"""What another device would do, simulated: no XLA, no float64, TF32, and the paths that are meant
for GPUs.
"""

import audit
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    TABLE,
    assert_close,
    assert_same,
    compiled,
    fit,
    make_variables,
    named,
    run_python,
    slices,
    small_data,
    small_model,
    sparse_gradients,
    train,
)

import tf_optim
from tf_optim._runtime import launch, sparse
from tf_optim._utils import devices

pytestmark = pytest.mark.core
HAS_TF32 = devices.has_tf32  # `as_on_a_gpu` replaces it


def traced(optimizer, variables, grads):
    optimizer.build(variables)
    graph = (
        tf.function(lambda: optimizer.apply(grads, variables))
        .get_concrete_function()
        .graph.as_graph_def()
    )
    return graph.library.function


@pytest.fixture
def without_xla(monkeypatch):
    """Whatever XLA compiles fails when it runs, as on a device that has no compiler."""
    function = tf.function

    def refusing(body=None, jit_compile=None, **options):
        def with_a_string(*arguments):
            tf.strings.to_number(tf.as_string(tf.timestamp()))
            return body(*arguments)

        return function(with_a_string if jit_compile else body, jit_compile=jit_compile, **options)

    def forget():
        devices.has_xla.cache_clear()
        launch.traced.cache_clear()

    forget()
    monkeypatch.setattr(tf, "function", refusing)
    yield
    forget()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.cpu
def test_a_file_that_was_saved_with_xla_trains_without_it(tmp_path, request):
    fit(model := compiled(small_model(), tf_optim.Adam(0.05, global_clipnorm=1.0)))
    model.save(tmp_path / "model.keras")
    fit(model)
    request.getfixturevalue("without_xla")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"))
    assert_close(loaded.get_weights(), model.get_weights())
    assert loaded.optimizer.get_config()["jit_compile"] == "auto"


@pytest.mark.grid
@pytest.mark.parametrize(
    "options", [{"global_clipnorm": 1.0, "skip_nonfinite": True}, {"catch_up": True}], ids=str
)
def test_float64_stays_on_the_host_if_the_device_lacks_it(options, monkeypatch):
    steps = sparse_gradients(4)
    expected = train(tf_optim.AdamW(0.1, **options), make_variables(TABLE), steps)
    monkeypatch.setattr(devices, "has_float64", lambda _: False)
    monkeypatch.setattr(devices, "has_xla", lambda _: False)
    assert_close(
        train(tf_optim.AdamW(0.1, **options), make_variables(TABLE), steps, "graph"), expected
    )
    nodes = [
        x
        for f in traced(tf_optim.AdamW(0.1, **options), make_variables(TABLE), steps[0])
        for x in f.node_def
    ]
    wide = [
        x for x in nodes if x.op != "Identity" and x.attr["T"].type == tf.float64.as_datatype_enum
    ]
    assert {x.device.rpartition("device:")[2] for x in wide} == {"CPU:0"}


@pytest.mark.full
@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize(
    "options",
    [{}, {"lazy": True}, {"catch_up": True, "gradient_accumulation_steps": 2}],
    ids=lambda x: "-".join(x),
)
def test_the_sparse_paths_for_gpus_give_the_results_of_those_for_cpus(options, mode):
    def run():
        optimizer, variables = tf_optim.AdamW(0.1, **options), make_variables(TABLE)
        train(optimizer, variables, sparse_gradients(6), mode)
        optimizer.finalize_variable_values(variables)
        return variables

    expected = run()
    with audit.as_on_a_gpu():
        assert_close(run(), expected)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("count", [0, 1, 16, 17, 1000])
def test_on_a_gpu_only_determinism_avoids_scatters_whose_order_matters(
    count, deterministic, monkeypatch
):
    monkeypatch.setattr(devices, "is_deterministic", lambda: deterministic)
    rng = np.random.default_rng(count)
    ids, rows, expected = (
        rng.zipf(1.5, count) % 6,
        rng.integers(-9, 9, (count, 3)),
        np.zeros((6, 3)),
    )
    np.add.at(expected, ids, -rows)
    with audit.as_on_a_gpu():
        optimizer, table = (
            tf_optim.SGD(1.0, lazy=True),
            [named("table/embeddings", np.zeros((6, 3)))],
        )
        assert_same(train(optimizer, table, [[slices(ids, rows)]]), [expected])
        operations = {
            node.op for f in traced(optimizer, table, [slices(ids, rows)]) for node in f.node_def
        }
    scatters = {x for x in operations if "Scatter" in x or "Segment" in x}
    assert (scatters == {"TensorScatterMin", "TensorScatterMax"}) == deterministic


def test_a_replica_on_a_gpu_sums_a_16_bit_table_s_rows_in_float32():
    with audit.as_on_a_gpu():
        mode = devices.mode_of("auto", "")._replace(deterministic=False)
    gradient = slices([1, 1], [[2048.0], [1.0]], "float16")  # float16 has no 2049
    merged = sparse.without_repeats(gradient, (3, 1), tf.float32, mode)
    assert_same([merged.indices, merged.values], [[1, sparse.NO_ROW], [[2049], [0]]])


@pytest.mark.full
def test_determinism_is_noticed():
    program = """
import tensorflow as tf
from tf_optim._utils import devices
before = devices.is_deterministic()
tf.config.experimental.enable_op_determinism()
print("found", before, devices.is_deterministic())
"""
    assert "found False True" in run_python("-c", program, TF_DETERMINISTIC_OPS="0")


@pytest.mark.parametrize("deterministic", [False, True])
def test_on_a_gpu_a_row_that_holds_nan_is_replaced(deterministic, monkeypatch):
    monkeypatch.setattr(devices, "is_deterministic", lambda: deterministic)
    table = tf.Variable([[np.nan], [2.0]])
    with audit.as_on_a_gpu():
        mode = devices.mode_of("auto", table.device)
    put = tf.function(lambda: sparse.put(table, tf.constant([0]), [[1.0]], mode), jit_compile=True)
    assert_same([put()], [[[1.0], [2.0]]])


@pytest.mark.parametrize(
    ("capability", "enabled", "expected"),
    [((9, 0), True, True), ((7, 5), True, False), ((9, 0), False, False)],
)
def test_tf32_follows_the_setting_and_the_gpu_whatever_a_product_shows(
    capability, enabled, expected, monkeypatch
):
    monkeypatch.setattr(devices, "_succeeds", lambda *_: False)  # as with NVIDIA_TF32_OVERRIDE=0
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["a GPU"])
    settings = tf.config.experimental
    monkeypatch.setattr(
        settings, "get_device_details", lambda _: {"compute_capability": capability}
    )
    monkeypatch.setattr(settings, "tensor_float_32_execution_enabled", lambda: enabled)
    assert HAS_TF32("/device:GPU:0") == expected


def test_cuda_without_libdevice_is_named(without_xla, monkeypatch):
    def failing(_):
        raise tf.errors.UnknownError(None, None, "JIT compilation failed.")

    devices._check_square_root.cache_clear()
    monkeypatch.setattr(tf, "sqrt", failing)
    with audit.as_on_a_gpu(), pytest.raises(RuntimeError, match="libdevice"):
        train(tf_optim.Adam(), [tf.Variable(1.0)], [[tf.ones([])]])


@pytest.mark.parametrize(
    ("create", "setting", "expected"),
    [
        (tf_optim.AdamW, "auto", True),
        (tf_optim.Soap, "auto", False),
        (lambda: tf_optim.AdamW(groups=[{"params": "*", "optimizer": "Soap"}]), "auto", False),
        (tf_optim.Soap, True, True),
    ],
)
@pytest.mark.whole_step
def test_on_a_gpu_xla_compiles_soap_s_decompositions_only_on_request(create, setting, expected):
    with audit.as_on_a_gpu():
        model = compiled(small_model(), create(), jit_compile=setting)
    assert model.jit_compile is expected
    assert model.get_compile_config()["jit_compile"] is expected


@pytest.mark.parametrize("setting", ["auto", True])
@pytest.mark.whole_step
def test_that_holds_for_a_soap_that_the_model_has_as_an_attribute(setting):
    class HasSoap(keras.Sequential):
        def compile(self, soap, **options):
            super().compile(**options)
            self.soap = soap

        def train_step(self, batch):
            self.soap.apply([tf.ones_like(w) for w in self.weights], self.weights)
            return {}

    with audit.as_on_a_gpu():
        model = HasSoap([keras.Input((3,)), keras.layers.Dense(3)])
        model.compile(tf_optim.Soap(), jit_compile=setting)
        assert model.jit_compile
        model.make_train_function()
    assert model.jit_compile is (setting is True)


def error_of_soap_s_first_step(shape, rank, mode="eager"):
    """For g = U·S·Vᵀ the step is U·Vᵀ."""
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(side, rank)))[0] for side in shape)
    g = (u * np.linspace(1, 2, rank) @ v.T).astype("float32")
    (w,) = train(tf_optim.Soap(1.0), [named("dense/kernel", np.zeros(shape))], [[g]], mode)
    return np.linalg.norm(w + u @ v.T) / np.sqrt(rank)


@pytest.mark.full
@pytest.mark.parametrize("rank", [1, 8])
def test_soap_under_tf32(rank, monkeypatch):
    def rounded(x):
        return (
            tf.bitcast((tf.bitcast(x, tf.int32) + (1 << 12)) & -(1 << 13), tf.float32)
            if x.dtype == "float32"
            else x
        )

    exact, matmul = error_of_soap_s_first_step((256, 256), rank), tf.matmul
    monkeypatch.setattr(tf, "matmul", lambda a, b, *x, **y: matmul(rounded(a), rounded(b), *x, **y))
    launch.traced.cache_clear()
    try:
        assert error_of_soap_s_first_step((256, 256), rank) < 2 * exact < 0.2
    finally:
        launch.traced.cache_clear()


@pytest.mark.full
@pytest.mark.parametrize(
    ("shape", "rank"), [pytest.param((256, 256), 64, marks=pytest.mark.full), ((24, 80), 24)]
)
def test_soap_inside_a_step_that_xla_compiles_whole(shape, rank):
    assert (
        error_of_soap_s_first_step(shape, rank, "xla")
        < 1.2 * error_of_soap_s_first_step(shape, rank)
        < 0.03
    )


def test_endless_skips_are_reported_by_the_end_of_a_compiled_fit():
    model, (x, y) = (
        compiled(small_model(), tf_optim.Adam(skip_nonfinite=True), jit_compile=True),
        small_data(32),
    )
    y[2:] = np.nan
    with pytest.warns(UserWarning, match=r"last steps \(30\) were skipped"):
        fit(model, data=(x, y), batch_size=1)


def test_without_xla_true_raises_but_an_old_config_and_ops_work(without_xla):
    with pytest.raises(ValueError, match="XLA does not work on"):
        train(tf_optim.SGD(0.5, jit_compile=True), [tf.Variable(1.0)], [[tf.ones([])]])
    of_format_1 = tf_optim.SGD.from_config({"learning_rate": 0.5, "jit_compile": True})
    assert train(of_format_1, [tf.Variable(1.0)], [[tf.ones([])]]) == [0.5]
    w = tf.Variable([1.0])
    tf_optim.ops.apply_gradient_descent(w, tf.ones([1]), lr=0.5)
    assert w.numpy() == 0.5
