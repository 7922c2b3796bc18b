"""How the tests and the notebooks share workers and caches. The fixtures are in tests/conftest.py."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

STARTUP = str(Path(__file__).parent / "tests/startup")
SHARE_A_RUN = ("02", "03", "04", "05", "06")  # these lessons, of which only one at a time may write to it
SLOWEST_FIRST = ["lessons", "test_studies", "09", "test_training", "test_cli", "07", "test_recovery", "08"]


def pytest_configure(config):
    """Set up the environment that workers, kernels and commands inherit."""
    if not hasattr(config, "workerinput"):
        caches = tempfile.TemporaryDirectory()
        config.add_cleanup(caches.cleanup)
        os.environ["RETILID_TEST_CACHES"] = caches.name
        paths = [STARTUP, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    sys.path.append(STARTUP)
    if sys.platform == "linux" and config.option.markexpr != "cuda":  # a GPU server may lack Jupyter
        fork_kernels(config)


def fork_kernels(config):
    """Those that nbval or a test starts. A command in a process of its own starts its kernels as ever."""
    import forks
    from jupyter_client.provisioning import local_provisioner

    local_provisioner.launch_kernel = forks.Kernel
    config.add_cleanup(forks.stop_server)


@pytest.hookimpl(tryfirst=True)  # before fixtures and kernels
def pytest_runtest_setup(item):
    """The lessons share one cache, so that the phantoms are simulated once. Each worker has another."""
    is_lesson = item.path.suffix == ".ipynb"
    cache = Path(os.environ["RETILID_TEST_CACHES"], "lessons" if is_lesson else str(os.getpid()))
    os.environ["RETILID_CACHE"] = str(cache)


def group_of(item):
    """The name of the tests that one worker takes together: those of a file, as a rule."""
    name = item.path.stem
    if item.path.suffix == ".ipynb":
        return "lessons" if name[:2] in SHARE_A_RUN else name[:2]
    return name


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {group: place for place, group in enumerate(SLOWEST_FIRST)}
        items.sort(key=lambda item: places.get(group_of(item), len(places)))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
