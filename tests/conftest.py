import os
import shutil
import tempfile
from typing import NamedTuple

import numpy as np
import pytest
from helpers import planted_arrays, splits_from

# Before JAX is imported. Tests and their subprocesses then share compilations, but not a user's.
_fresh = tempfile.TemporaryDirectory(prefix="cbm-jax-tests-")
_cache = os.environ.setdefault("CBM_JAX_TEST_CACHE", _fresh.name)
os.environ["CBM_JAX_CACHE"] = _fresh.name
os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache + "/compilations"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# The tests' arrays are so small that optimising the machine code costs more time than it saves.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["COLUMNS"] = "120"


def pytest_unconfigure():
    _fresh.cleanup()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cbm(capsys, monkeypatch):
    """Runs the command in this process, and checks its exit status."""
    from cbm_jax import progress
    from cbm_jax.cli import main

    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 3600)  # a slow machine prints no more

    def call(*args, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return call


@pytest.fixture(scope="session")
def planted():
    return planted_arrays()


@pytest.fixture(scope="session")
def planted_store(tmp_path_factory, planted):
    from cbm_jax.io.store.importing import import_arrays

    names = [f"part {k}" for k in range(12)]
    path = tmp_path_factory.mktemp("planted") / "store"
    return import_arrays(path, planted, names, ["ant", "bee", "cat", "dog"]).path


@pytest.fixture
def planted_file(tmp_path, planted):
    np.savez(tmp_path / "data.npz", **{k: v for k, v in planted.items() if k[0] != "C"})
    return tmp_path / "data.npz"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from planted_scenes import plant_scenes

    return plant_scenes(tmp_path_factory.mktemp("scenes") / "store")


@pytest.fixture(scope="session")
def planted_data(planted):
    """The arrays of `planted_store`, as a user would hold them."""
    return splits_from(planted, [f"part {k}" for k in range(12)], ["ant", "bee", "cat", "dog"])


@pytest.fixture(scope="module")
def browser():
    from browsing import PATIENCE

    api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, timeout=1000 * PATIENCE)
