"""Several worker processes on this machine, which run replicas/worker.py.

Expected values come from one device.
"""

import os
import shutil
import signal

import numpy as np
import pytest
from helpers import TESTS, assert_close, assert_same, finish, run_python
from workers import finish_all, started

WORKER, LOOP = TESTS / "distribute/replicas/worker.py", TESTS / "distribute/replicas/worker_loop.py"
CASES = ("dense", "lazy", "catch_up", "mixed", "accumulation", "matrices")
CASES_ON_WORKERS = int(os.environ.get("BATCH_CASES", 3))


def results(count, folder, *tasks, script=WORKER, replicas=1):
    with started(count, script, folder, *tasks, replicas=replicas) as workers:
        finish_all(workers)
    return [dict(np.load(folder / f"{index}.npz")) for index in range(count)]


def alone(folder, *tasks, script=WORKER):
    run_python(script, folder, *tasks)
    return dict(np.load(folder / "alone.npz"))


def assert_all_end_as_one_device(workers, expected):
    for task, values in expected.items():
        assert_close([workers[0][task]], [values])
        assert_same([each[task] for each in workers], [workers[0][task]] * len(workers))


@pytest.mark.slow
def test_two_workers_with_sharded_state(tmp_path):
    fits = ["fit:lazy:sharded", "fit:mixed:sharded", "fit:accumulation:sharded"]
    fits += ["narrow_state:int8", "narrow_state:int8:sharded", "narrow_state:bfloat16"]
    workers = results(
        2, tmp_path, *fits, "share_of_state", "float16_overflow", "several_steps_per_execution"
    )
    assert_all_end_as_one_device(workers, alone(tmp_path, *fits, "float16_overflow"))
    shares = [each["share_of_state"] for each in workers]
    assert sum(shares) == pytest.approx(1)
    assert max(shares) <= 0.55


@pytest.mark.full
def test_two_workers_have_the_whole_batch_s_result(tmp_path):
    cases = [f"whole_batch:{seed}" for seed in range(CASES_ON_WORKERS)]
    assert_all_end_as_one_device(results(2, tmp_path, *cases), alone(tmp_path, *cases))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "replicas"), [(2, 1), (3, 1), (2, 2)])
def test_every_case_ends_as_on_one_device(count, replicas, tmp_path):
    fits = [f"fit:{case}:{sharded}" for case in CASES for sharded in ("", "sharded")]
    workers, expected = (
        results(count, tmp_path, *fits, replicas=replicas),
        alone(tmp_path, *fits[::2]),
    )
    assert_all_end_as_one_device(
        workers, {task: expected[task.removesuffix("sharded")] for task in fits}
    )


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_backup_on_three_workers_and_on_one(tmp_path):
    with started(3, WORKER, tmp_path, "with_backup:2") as workers:
        finish(workers[1], expect=-signal.SIGKILL, timeout=300)
    (tmp_path / "unbroken").mkdir()
    unbroken = results(3, tmp_path / "unbroken", "with_backup")[0]["with_backup"]
    shutil.copytree(tmp_path / "backup_2", tmp_path / "backup_alone")
    resumed, on_one = (
        results(3, tmp_path, "with_backup")[0]["with_backup"],
        alone(tmp_path, "with_backup")["with_backup"],
    )
    assert (unbroken[-1], resumed[-1], on_one[-1]) == (0, 1, 1)  # the first epoch that each has run
    assert_close([resumed[:-1], on_one[:-1]], [unbroken[:-1]] * 2)


@pytest.mark.slow
def test_sharded_state_inside_keras_s_loss_scale_resumes_on_other_numbers_of_workers(tmp_path):
    expected = results(2, tmp_path, "keras_wrapper:save")[0]["keras_wrapper:save"]
    resumed = [results(3, tmp_path, "keras_wrapper:load")[0], alone(tmp_path, "keras_wrapper:load")]
    assert_close([each["keras_wrapper:load"] for each in resumed], [expected] * 2)


@pytest.mark.slow
def test_workers_that_loaded_different_state_are_told(tmp_path):
    assert len(results(2, tmp_path, "out_of_step")) == 2


@pytest.mark.slow
def test_moving_statistics_are_shared_and_metrics_of_one_worker_refused(tmp_path):
    workers = results(2, tmp_path, "batch_normalization", "metrics_outside_the_scope")
    assert_all_end_as_one_device(workers, alone(tmp_path, "batch_normalization"))


@pytest.mark.slow
def test_a_custom_loop_under_tensorflow_s_own_class_resumes_after_a_kill(tmp_path):
    with started(2, LOOP, tmp_path, "kill") as workers:
        finish(workers[1], expect=-signal.SIGKILL, timeout=300)
    (first, second), expected = (
        results(2, tmp_path, "resume", script=LOOP),
        alone(tmp_path, "alone", script=LOOP),
    )
    assert first["resumed_from"] == 4
    assert_same(first.values(), second.values())
    assert_same([first["resumed"]], [first["unbroken"]])
    assert_close([first["unbroken"], first["fit"]], [expected["unbroken"], expected["fit"]])
