"""Runs the tests in replicas/, each strategy in a process of its own: two in one process can abort
TensorFlow.
"""

import sys

import pytest
import tensorflow as tf
from helpers import TESTS, assert_close, compiled, fit, run_python, small_model

import tf_optim

CASES = TESTS / "distribute" / "replicas"


def assert_cases_pass(replicas, folder, *selection, files=("mirrored.py", "mixed.py")):
    arguments = [
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        *(CASES / name for name in files),
        *selection,
    ]
    assert " passed" in run_python(*arguments, REPLICAS=str(replicas), SAVED=str(folder))


@pytest.mark.slow
def test_state_sharded_over_four_replicas_resumes_on_one_and_on_two(tmp_path):
    assert_cases_pass(4, tmp_path, "-m", "handover")
    for replicas in (1, 2):
        assert_cases_pass(replicas, tmp_path, "-m", "handover")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["mirrored.py", "mixed.py"])
def test_four_replicas(file, tmp_path):
    assert_cases_pass(4, tmp_path, "-m", "", files=[file])


@pytest.mark.slow
def test_one_replica(tmp_path):
    assert_cases_pass(1, tmp_path, "-m", "one_replica")


def test_two_replicas(tmp_path):
    assert_cases_pass(2, tmp_path, "-m", "quick")


@pytest.mark.full
@pytest.mark.parametrize("file", ["mirrored.py", "mixed.py"])
def test_every_feature_on_two_replicas(file, tmp_path):
    assert_cases_pass(2, tmp_path, "-m", "not (handover or quick or slow)", files=[file])


@pytest.mark.slow
def test_the_other_classes_on_two_replicas(tmp_path):
    assert_cases_pass(2, tmp_path, "-m", "slow", files=["mirrored.py"])


@pytest.mark.full
def test_fit_on_two_replicas_has_the_whole_batch_s_result(tmp_path):
    assert_cases_pass(2, tmp_path, files=["whole_batch.py"])


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [3, 4])
def test_fit_on_more_replicas_has_the_whole_batch_s_result(replicas, tmp_path):
    assert_cases_pass(replicas, tmp_path, files=["whole_batch.py"])


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
def test_our_strategy_starts_no_tuning_thread_for_a_replica():
    """Each of these can make `fit` pause.

    The program avoids `helpers`, which turns all of them off.
    """
    program = """
import os, tensorflow as tf, tf_optim
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
iterators = []
def new_threads(library):
    strategy = library.MirroredStrategy(["CPU:0", "CPU:1"])
    dataset = strategy.experimental_distribute_dataset(tf.data.Dataset.range(99).batch(2))
    before = len(os.listdir("/proc/self/task"))
    for _ in range(20):
        iterators.append(iter(dataset))
        next(iterators[-1])
    return (len(os.listdir("/proc/self/task")) - before) / 20
fewer = round(new_threads(tf.distribute) - new_threads(tf_optim.distribute))
print("fewer for each iterator:", fewer, flush=True)
os._exit(0)
"""
    assert "fewer for each iterator: 2" in run_python("-c", program)


@pytest.mark.full
def test_an_iterator_can_be_freed_while_it_reads_ahead():
    """`evaluate` does that after one batch. The options are those that Keras gives to arrays."""
    program = """
import tensorflow as tf, tf_optim
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf_optim.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
options = tf.data.Options()
options.experimental_optimization.apply_default_optimizations = False
slow = tf.data.Dataset.range(99).map(lambda _: tf.linalg.inv(tf.random.normal([500, 500]))[0])
dataset = strategy.experimental_distribute_dataset(slow.batch(2).with_options(options))
print("batches:", len([next(iter(dataset)) for _ in range(10)]))
"""
    # With these, glibc overwrites memory as it is freed.
    scribbling = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert "batches: 10" in run_python("-c", program, **scribbling)


@pytest.mark.full
@pytest.mark.core
def test_a_second_device(tmp_path):
    assert_cases_pass(2, tmp_path, "-m", "not full", files=["second_device.py"])


@pytest.mark.full
def test_our_strategy_on_two_devices(tmp_path):
    assert_cases_pass(2, tmp_path, "-m", "full", "-k", "our_strategy", files=["second_device.py"])


@pytest.mark.slow
def test_the_audit_of_every_algorithm_on_two_devices(tmp_path):
    selection = ["-m", "full", "-k", "not our_strategy"]
    assert_cases_pass(2, tmp_path, *selection, files=["second_device.py"])


@pytest.mark.slow
def test_lenet_recipes(tmp_path):
    assert_cases_pass(2, tmp_path, files=["lenet.py"])


@pytest.mark.slow
def test_lenet_grid(tmp_path):
    assert_cases_pass(2, tmp_path, "-m", "slow", files=["lenet.py"])


def test_one_device_strategy_and_an_unsupported_one():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = compiled(small_model(), tf_optim.Adam(0.05, shard_state=True))
    plain = compiled(small_model(), tf_optim.Adam(0.05))
    for each in (model, plain):
        fit(each)
    assert_close(model.get_weights(), plain.get_weights())
    with (
        tf.distribute.experimental.CentralStorageStrategy(["CPU:0"]).scope(),
        pytest.raises(ValueError, match="not support"),
    ):
        tf_optim.Adam()
