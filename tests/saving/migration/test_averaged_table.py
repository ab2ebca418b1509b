"""In release 0.2.0, a table with an average updated all its rows, and saved no history."""

import pickle

import averaged_table
import pytest
import saved_runs
from helpers import TESTS, assert_close

FOLDER = TESTS / "data" / "averaged_table_format_2"


@pytest.mark.grid
@pytest.mark.parametrize("route", ["tree", "plain list", *saved_runs.ROUTES])
def test_it_ends_as_it_would_have_in_that_release(route):
    model = averaged_table.new_model()
    if route in saved_runs.ROUTES:
        model = saved_runs.read(model, FOLDER, route)
    else:
        model.train_on_batch(*(x[:1] for x in averaged_table.data(2)))  # leaves rows behind
        saved = pickle.loads((FOLDER / "unversioned.pickle").read_bytes())
        if route == "tree":
            model.set_state_tree(saved["tree"])
        else:
            model.set_weights(pickle.loads((FOLDER / "weights.pickle").read_bytes())[0])
            model.optimizer.set_weights(saved["list"])
    assert_close(averaged_table.ending(model), saved_runs.expected_ending(FOLDER))
    assert model.optimizer.inner_optimizer.plan()[0]["catch_up"]
