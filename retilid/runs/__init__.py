"""Run folders: `folder` knows their files, `run` reads them, and each other file is a verb."""

from retilid.runs.run import Run
