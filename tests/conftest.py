import shutil

import pytest

import retilid
from retilid.data.phantoms import write_phantoms

QUICK = {"epochs": 2, "batch_size": 16, "k": 8, "finetune_epochs": 1, "finetune_steps": 4, "device": "cpu"}


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` must work on a GPU server that lacks what the other test files import."""
    other_file = collection_path.is_file() and collection_path.name != "test_cuda.py"
    return True if config.option.markexpr == "cuda" and other_file else None


@pytest.fixture(scope="session")
def quick():
    """Makes settings that train in a second."""
    return lambda **changes: retilid.preset("demo", **QUICK | changes)


@pytest.fixture(scope="session")
def quick_flags():
    return [f"--set={key}={value}" for key, value in QUICK.items()] + ["--preset=demo"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """72 simulated scans of 24 patients. Tests that change them take `own_folder`."""
    return write_phantoms(tmp_path_factory.mktemp("data") / "eyes", patients=24)


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "eyes")


@pytest.fixture(scope="session")
def scans(folder):
    return retilid.load_scans(folder)


@pytest.fixture(scope="session")
def run(scans, quick, tmp_path_factory):
    return retilid.pretrain(scans, quick(), tmp_path_factory.mktemp("runs") / "run")
