"""Exercises that check themselves, and the students' edition of a notebook.

A lesson holds its own solutions. A code line that ends in `# solution` keeps only its left-hand side for
students, and a cell tagged `solution` is left out.
"""

import re
from collections.abc import Callable
from typing import Any

from nbformat import NotebookNode

SOLUTION = re.compile(r"^( *(?:return|[\w, ]+ =)) .*  # solution$", re.M)


def check(answer: Any, holds: Callable[[Any], Any], hint: str) -> None:
    """Say whether `holds(answer)`, with the hint if not. It never raises, so "run all" passes over blanks."""
    function_with_a_blank = callable(answer) and ... in answer.__code__.co_consts
    if answer is ... or function_with_a_blank:
        print("Not tried yet. Replace each ... with your answer.")
        return
    try:
        verdict = "Right." if holds(answer) else f"Not yet. Hint: {hint}"
    except Exception as error:  # a learner's code may fail in any way
        verdict = f"Not yet: {type(error).__name__}: {error}\nHint: {hint}"
    print(verdict)


def blank_solutions(notebook: NotebookNode) -> None:
    """In place. Outputs go too, as some give the answers away."""
    notebook.cells = [cell for cell in notebook.cells if "solution" not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(source=SOLUTION.sub(r"\1 ...", cell.source), outputs=[], execution_count=None)
