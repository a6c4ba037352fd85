"""A loader that has no rank refuses to run where a launcher has started several processes."""

import json

import numpy as np
import pytest

import tensorwell as tw

ROWS = tw.dataset({"x": np.arange(4)})
CLUSTER = {"cluster": {"chief": ["a:1"], "worker": ["b:1"]}}


def launch(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value if isinstance(value, str) else json.dumps(value))


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "0", "WORLD_SIZE": "2"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"PMI_SIZE": "2"},
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"},
        {"TF_CONFIG": CLUSTER | {"task": {"type": "worker", "index": 0}}},
    ],
)
def test_several_processes(monkeypatch, variables):
    early = tw.Loader(ROWS, 2)
    launch(monkeypatch, variables)
    for use in (lambda: tw.Loader(ROWS, 2), lambda: list(early)):
        with pytest.raises(tw.SchemaError, match=r"one of 2 .* give rank and world_size"):
            use()
    assert len(list(tw.Loader(ROWS, 2, rank=1, world_size=2))) == 1
    for options in ({"world_size": 1}, {"local": True}):
        assert len(list(tw.Loader(ROWS, 2, **options))) == 2


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "0", "WORLD_SIZE": "1", "SLURM_PROCID": "3", "SLURM_NTASKS": "4"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        {"TF_CONFIG": CLUSTER | {"task": {"type": "evaluator", "index": 0}}},
    ],
)
def test_a_process_on_its_own(monkeypatch, variables):
    launch(monkeypatch, variables)
    assert len(list(tw.Loader(ROWS, 2))) == 2
