"""Tests and notebook kernels start with no runs and no downloaded data, so that nothing stale can hide a fault."""

import os
import tempfile

import pytest


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    os.environ["DCNFIS_RUNS"] = f"{scratch.name}/runs"
    os.environ["DCNFIS_DATA"] = f"{scratch.name}/data"
    os.environ["TQDM_DISABLE"] = "1"  # a bar appears only on a slow machine, and would change a cell's output


@pytest.fixture(autouse=True)
def runs(request, tmp_path, monkeypatch):
    """Each test has its own empty runs folder. The docstrings' examples share one, and write to a scratch folder."""
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(tmp_path)
    else:
        monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "runs"))
        monkeypatch.setenv("DCNFIS_DATA", str(tmp_path / "data"))
    return tmp_path / "runs"
