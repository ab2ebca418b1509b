"""What each release has saved under Keras 2 resumes."""

import keras2_runs
import numpy as np
import pytest
from helpers import TESTS, assert_close

FOLDERS = sorted((TESTS / "data").glob("keras2_format_*/*"))


@pytest.mark.parametrize("name", keras2_runs.FILES)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda x: f"{x.parent.name}-{x.name}")
def test_a_saved_run_resumes(folder, name):
    model = keras2_runs.read(folder.name, folder / name)
    assert_close(keras2_runs.ending(model), list(np.load(folder / "ending.npz").values()), 1e-4)
    if folder.name == "scaled" and name != "model.h5":  # which holds no loss scale
        assert model.optimizer.loss_scale == 2.0 ** (15 + 96 // 5)
