"""The search that tunes the convergence benchmark's optimizers."""

import importlib
import math

import pytest
from helpers import ROOT


@pytest.mark.parametrize(("trials", "rate", "warmup"), [(3, 0.012, 0.05), (50, 0.024, 0.0)])
def test_the_search_descends_within_its_trials_and_repeats_none(trials, rate, warmup, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tried = []

    def loss(settings):
        tried.append(tuple(settings.values()))
        return math.log(settings["lr"] / 0.024) ** 2 + settings["warmup"]

    search = importlib.import_module("convergence").coordinate_search
    best = search(loss, {"lr": 0.003, "warmup": 0.05, "nesterov": True}, trials)
    assert best == {"lr": rate, "warmup": warmup, "nesterov": True}
    assert len(set(tried)) == len(tried) <= trials
