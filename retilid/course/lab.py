"""A learner's own copy of the lessons."""

from pathlib import Path

import nbformat

from retilid.batch.execute import notebook_folder
from retilid.course.exercises import blank_solutions
from retilid.files import write_text


def copy_lessons(folder: Path, student: bool) -> tuple[list[Path], list[Path]]:
    """The lessons that were copied there, and those that were there already and are left as they are."""
    copied, kept = [], []
    for source in sorted(notebook_folder().glob("*.ipynb")):
        target = folder / source.name
        if target.exists():
            kept.append(target)
            continue
        notebook = nbformat.read(source, 4)
        if student:
            blank_solutions(notebook)
        write_text(nbformat.writes(notebook), target)
        copied.append(target)
    return copied, kept
