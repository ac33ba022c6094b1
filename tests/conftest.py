import gc
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

from fuser_dist import cache
from fuser_dist.codegen import generated
from fuser_dist.frontend import outcome
from fuser_dist.runtime import executable, executables
from fuser_dist.schedulers import row_tile
from fuser_dist.schedulers.nest.tilings import tiling
from tests import few_rows  # noqa: F401 (it reads the threshold before that is patched)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the sampled tests")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    seen, kept, dropped = Counter(), [], []
    for item in items:
        mark = item.get_closest_marker("sampled")
        (dropped if mark and seen[item.function] % mark.kwargs["every"] else kept).append(item)
        seen[item.function] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_collection_finish():
    """Walking torch's objects in every full collection takes a sixth of the planning time."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    """The GPU where there is one, so that the same suites run on both."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def seed():
    """Every test, and every rank of one, draws the same numbers on every run."""
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def plans_are_not_kept():
    """Tests patch the compiler, which its digest would not show. What they run still goes through
    the text that would have been kept."""

    def through_text(given, make):
        made = make()
        try:
            return cache.plain.loads(cache.plain.dumps(made))
        except cache.plain.NotPlain:
            return made

    with pytest.MonkeyPatch.context() as patch:
        for module in (outcome, executable, generated):
            patch.setattr(module, "remembered", through_text)
        yield


@pytest.fixture(scope="session", autouse=True)
def row_tiles_take_few_rows():
    """So that small tensors test them. `few_rows` has what users get for those."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_tile, "_FEWEST_ROWS", 0)
        yield


@pytest.fixture
def large_tilings(monkeypatch):
    """Small tensors get the vectors and steps of those that fill a GPU many times."""
    monkeypatch.setattr(tiling, "_ONE_WAVE", 1e-6)


@pytest.fixture(params=["small", "large"])
def either_tiling(request):
    if request.param == "large":
        request.getfixturevalue("large_tilings")


@pytest.fixture
def slow(request):
    if not request.config.getoption("--all"):
        pytest.skip("runs with --all")


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows with each graph that is compiled from now on."""
    torch.compiler.reset()
    made, fit = [], executable.fit
    monkeypatch.setattr(executables, "_shared", type(executables._shared)())
    monkeypatch.setattr(executable, "fit", lambda *given: made.append(1) or fit(*given))
    return made
