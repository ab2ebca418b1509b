import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("helpers", "devices")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def gpu_paths():
    """Turns TF32 off on a real GPU. For `tox -e gpu -- --cpu`, forces the paths for GPUs."""
    import tensorflow as tf  # noqa: PLC0415

    if tf.config.list_physical_devices("GPU"):
        tf.config.experimental.enable_tensor_float_32_execution(False)
    if not os.environ.get("AS_ON_A_GPU"):
        yield
        return
    import audit  # noqa: PLC0415

    with audit.as_on_a_gpu():
        yield


@pytest.fixture
def traces(monkeypatch):
    """A function that counts the `tf.function`s that tf_optim has made so far in this test."""
    import tensorflow as tf  # noqa: PLC0415

    made, original = [], tf.function

    def counted(function=None, **options):
        if getattr(function, "__module__", "").startswith("tf_optim"):
            made.append(function.__name__)
        return original(function, **options)

    monkeypatch.setattr(tf, "function", counted)
    return lambda: len(made)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves all cases of a `grid` but the first to the full run, and skips `cpu` on a GPU."""
    import tensorflow as tf  # noqa: PLC0415

    on_a_gpu = os.environ.get("AS_ON_A_GPU") or tf.config.list_physical_devices("GPU")
    seen = set()
    for item in items:
        if on_a_gpu and item.get_closest_marker("cpu"):
            item.add_marker(pytest.mark.skip(reason="it is about CPUs"))
        if item.get_closest_marker("grid") and not item.get_closest_marker("full"):
            if item.function in seen:
                item.add_marker(pytest.mark.full)
            seen.add(item.function)
