import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from perfkit.core.registry import CASE_TYPES, KERNELS, load_built_ins

# The first example of a property may wait for Numba, hence no deadline.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.doubles.board.fixture"]

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of upstream data beside the checkout. CI must have it."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no folder `shared` beside the checkout")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def own_lock_folder(tmp_path_factory):
    """Test processes must not wait for each other, or for the user's sweeps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFKIT_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(autouse=True)
def forget_registered_variants_and_operators():
    load_built_ins()
    kernels, case_types = list(KERNELS), dict(CASE_TYPES)
    yield
    KERNELS[:] = kernels
    CASE_TYPES.clear()
    CASE_TYPES.update(case_types)


@pytest.fixture
def no_waiting(monkeypatch):
    """For tests with scripted times, which the machine's real load must not change."""
    monkeypatch.setattr("perfkit.devices.sampling.wait_between", lambda *_: 0.0)


@pytest.fixture(autouse=True)
def build_folder(tmp_path_factory, monkeypatch):
    """No test may use the user's builds, or another test's."""
    folder = tmp_path_factory.getbasetemp() / "builds" / uuid.uuid4().hex
    monkeypatch.setenv("PERFKIT_BUILD_DIR", str(folder))
    return folder
