"""Runs the examples of docs/extending.md as they are written, on fewer phantoms."""

import re
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from retilid.runs import pretrain

PAGE = Path(__file__).parents[1] / "docs/extending.md"


def test_the_examples_run(scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pretrain, "load_scans", lambda _: scans)
    found = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, namespace := {})
            found |= namespace

    assert Path("runs/vicreg/encoder.safetensors").exists()
    logged = EventAccumulator("logs/demo").Reload().Scalars("lid")
    assert [event.step for event in logged] == [1, 2]
    assert [event.value for event in logged] == pytest.approx(found["run"].history["lid"].tolist())
    assert len(found["x"]) == 1 and found["loss"].isfinite()
    assert [round(np.median(found[name])) for name in ("among_known", "of_directions")] == [5, 4]
    assert found["profile"]["lid"].iloc[-1] == pytest.approx(2, abs=0.4)
