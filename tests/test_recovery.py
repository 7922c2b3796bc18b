"""Kills, full disks, rival commands and hostile run folders."""

import pickle
import shutil
import signal
import sys
from pathlib import Path

import forks
import numpy as np
import pytest
import torch

import retilid
from retilid import RetilidError, Run
from retilid.cli import main
from retilid.runs.folder import RunFolder
from retilid.training.pretraining import Pretraining

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and resource limits")

# Forks a job again and again, and kills each just before its second rename of a file. Every state that the
# disk passes through is thereby left once, with a temporary file in it, and resumed from.
KILLER = """
import os, pathlib, re, signal, sys
import retilid.cli, retilid.runs.pretrain, retilid.summary
from retilid.data import cache
from retilid.training import checkpoints

# Slow the first time in a process, so done before the forks.
retilid.cli.app(["pretrain", "--help"], standalone_mode=False)
cache.scans_entry(pathlib.Path(), [])

checkpoints.SAVE_EVERY = checkpoints.WORK_PER_SAVE = 0
replace, seen, kills = pathlib.Path.replace, set(), 0
while True:
    reader, writer = os.pipe()
    if not os.fork():
        def replace_or_die(source, target):
            state = re.sub("partial-[0-9a-f]+", "partial", f"{target} {source.stat().st_size}")
            if state not in seen:
                os.write(writer, state.encode())
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(source, target)
        pathlib.Path.replace = replace_or_die
        retilid.cli.main()
    os.close(writer)
    if (status := os.wait()[1]) != signal.SIGKILL:
        print("kills", kills)
        sys.exit(status > 0)
    seen.add(os.read(reader, 4096).decode())
    kills += 1
"""


@linux
def test_a_run_killed_at_every_write_ends_as_an_unbroken_one(run, folder, quick_flags, tmp_path):
    words = ["pretrain", folder, "--out", tmp_path / "run", *quick_flags]
    result = forks.python(KILLER, *words, RETILID_CACHE=str(tmp_path / "cache"))
    assert result.returncode == 0 and int(result.stdout.split()[-1]) > 25, result.stderr[-2000:]
    files = sorted(path.relative_to(run.folder) for path in run.folder.rglob("*.*"))
    assert sorted(path.relative_to(tmp_path / "run") for path in tmp_path.glob("run/**/*.*")) == files
    for name in set(files) - {Path("history.csv")}:
        assert (tmp_path / "run" / name).read_bytes() == (run.folder / name).read_bytes(), name
    assert (
        Run.open(tmp_path / "run").history.drop(columns="seconds").equals(run.history.drop(columns="seconds"))
    )


def fill_the_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


@linux
@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130, "Stopped. Repeat the command to resume."),
        (lambda: torch.empty(2**48), 2, "Out of memory"),
        (lambda: np.empty(2**48), 2, "Out of memory"),
        (fill_the_disk, 2, "no room on the disk"),
    ],
)
def test_a_mishap_gives_one_line_and_resumes(
    run, folder, quick, quick_flags, tmp_path, capsys, mishap, status, message
):
    import resource

    steps, forward, limits = iter(range(99)), Pretraining.forward, resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=str(status)):
        patch.setattr(
            Pretraining, "forward", lambda *call: (next(steps) == 4 and mishap(), forward(*call))[1]
        )
        patch.setattr(sys, "argv", ["retilid", "pretrain", str(folder), f"--out={tmp_path}", *quick_flags])
        try:
            main()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (
        message in capsys.readouterr().err.splitlines()[-1] and (tmp_path / "checkpoint.safetensors").exists()
    )
    assert retilid.pretrain(folder, quick(), tmp_path).test_predictions.equals(run.test_predictions)


def test_a_second_command_is_turned_away_but_may_read(run, scans, quick, tmp_path):
    busy, new = shutil.copytree(run.folder, tmp_path / "busy"), tmp_path / "new"
    with RunFolder(busy).locked(), RunFolder(new).locked():
        for attempt in (lambda: retilid.fit(busy), lambda: retilid.pretrain(scans, quick(), new)):
            with pytest.raises(RetilidError, match="Another command is working"):
                attempt()
        assert len(retilid.pretrain(scans, quick(), busy).predict(scans.paths[0])) == 1
    assert [path.name for path in new.glob("[!.]*")] == []


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_in_a_run_are_refused_unopened(run, scans, tmp_path):
    copy, trap = shutil.copytree(run.folder, tmp_path / "run"), Trap(tmp_path / "sprung")
    for path in copy.glob("*.safetensors"):
        path.write_bytes(pickle.dumps(trap))
    np.save(copy / "features/pretrained.npy", np.array([trap]))
    opened = Run.open(copy)
    for use in (
        opened.features,
        lambda: opened.familiar,
        lambda: opened.embed(scans.paths[0]),
        lambda: opened.classifier,
    ):
        with pytest.raises(RetilidError, match="damaged"):
            use()
    assert not trap.path.exists()
