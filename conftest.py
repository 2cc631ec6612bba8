"""Tests and notebook kernels start with no runs and no downloaded data, so that nothing stale can hide a fault."""

import os
import tempfile

import pytest


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    os.environ["DCNFIS_RUNS"] = f"{scratch.name}/runs"
    os.environ["DCNFIS_DATA"] = f"{scratch.name}/data"


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """Each test has its own empty runs folder."""
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("DCNFIS_DATA", str(tmp_path / "data"))
    return tmp_path / "runs"
