"""What each release has saved of L-BFGS and BFGS resumes."""

import pytest
import quasi_newton_runs
import saved_runs
from helpers import TESTS, assert_close

FOLDERS = sorted((TESTS / "data").glob("quasi_newton_format_*/*"))


@pytest.mark.grid
@pytest.mark.parametrize("route", saved_runs.ROUTES)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda x: f"{x.parent.name}-{x.name}")
def test_a_saved_run_resumes(folder, route):
    model = saved_runs.read(quasi_newton_runs.new_model(folder.name), folder, route)
    # A line search magnifies another processor's rounding errors.
    assert_close(quasi_newton_runs.ending(model), saved_runs.expected_ending(folder), 1e-3)
    assert model.optimizer.result.evaluations == 12
