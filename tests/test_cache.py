import shutil
import stat
import zipfile

import pytest
from typer.testing import CliRunner

import retilid
from retilid import RetilidError
from retilid.cli import app
from retilid.data import cache, catalogue, public


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A cache folder that anyone may read, and that holds a file of the user's."""
    (home := tmp_path / "cache").mkdir(mode=0o755)
    (home / "thesis.txt").write_text("mine")
    monkeypatch.setenv("RETILID_CACHE", str(home))
    monkeypatch.setattr(catalogue, "SETTLED", 0)
    return home


def mentions(home, name):
    return any(name.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())


def command(*words):
    result = CliRunner().invoke(app, ["cache", *words])
    assert result.exit_code == 0
    return result.output


def test_the_cache_is_private_listed_and_cleared(home, own_folder, quick):
    retilid.load_scans(own_folder).images(quick())
    (entry,) = home.glob("*-scans")
    assert stat.S_IMODE(entry.stat().st_mode) == 0o700
    assert f"72 file(s) in {own_folder}" in command() and f"{home} holds 0.5 MB" in command()
    assert "is empty" in command("--clear")
    assert [path.name for path in home.iterdir()] == ["thesis.txt"]


def test_clearing_spares_a_user_s_folders_that_are_named_like_downloads(home):
    own = ["kermany/a.png", "octmnist_64/a.png", "kermany.download", ".partial-notes", ".partial-0123abcd-x"]
    for name in [*own, ".partial-0123abcd-kermany/a.png", f".partial-0123abcd-{'0' * 16}-scans/a.npy"]:
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text("contents")
    assert "is empty" in command() and "is empty" in command("--clear")
    left = {path.relative_to(home).as_posix() for path in home.rglob("*") if path.is_file()}
    assert left == {"thesis.txt", *own}


def test_a_download_is_listed_and_cleared(home, folder, monkeypatch):
    def download(name):
        with zipfile.ZipFile(home / "archive", "w") as archive:
            archive.write(folder / "CNV/CNV-1-1.png", "CellData/OCT/train/CNV/CNV-1-1.png")
        return home / "archive"

    monkeypatch.setattr(public, "_download", download)
    assert not retilid.load_scans("kermany").notes  # its mark is not taken for a file that was passed over
    assert "a public data set (kermany)" in command()
    command("--clear")
    assert [path.name for path in home.iterdir()] == ["thesis.txt"]


def test_an_unmarked_download_of_an_earlier_release_is_used(home, folder, monkeypatch):
    shutil.copytree(folder, home / "kermany/CellData/OCT/train")
    monkeypatch.delattr(public, "_download")
    assert len(retilid.load_scans("kermany")) == 72


def test_deleted_scans_leave_the_cache_when_it_is_next_used(home, own_folder, folder, quick):
    (own_folder / "CNV/CNV-1-1.png").rename(own_folder / "CNV/private-name.png")
    retilid.load_scans(own_folder).images(quick())
    assert mentions(home, "private-name")
    (own_folder / "CNV/private-name.png").unlink()
    retilid.load_scans(folder)
    assert not mentions(home, "private-name") and not list(home.rglob("*.npy"))


def test_a_folder_has_one_entry_and_outdated_ones_go(home, own_folder, quick):
    (home / f"{'0' * 16}-scans.npy").write_text("of another version")
    retilid.load_scans(own_folder).images(quick())
    shutil.copy(own_folder / "CNV/CNV-1-1.png", own_folder / "CNV/CNV-1-9.png")
    retilid.load_scans(own_folder).images(quick())
    assert len(list(home.rglob("*.npy"))) == len(list(home.glob("*-scans"))) == 1
    shutil.rmtree(own_folder)
    assert "is empty" in command()


def test_only_a_change_of_code_outdates_an_entry():
    first = cache._statements('def f():\n    """One."""\n    return 1  # one\n')
    assert first == cache._statements('# New.\n\ndef f():\n    """Two."""\n    return 1\n')
    assert first != cache._statements('def f():\n    """One."""\n    return 2  # one\n')


def test_a_cache_that_cannot_be_written_gets_a_clear_line(home, folder, monkeypatch):
    monkeypatch.setenv("RETILID_CACHE", str(home / "thesis.txt/cache"))  # root would ignore permissions
    with pytest.raises(RetilidError, match=r"Cannot write to .*Set RETILID_CACHE"):
        retilid.load_scans(folder)
