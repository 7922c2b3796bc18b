"""From the `method` setting to a Method: one of the table's, or a class in a user's own file.

Only `build_method` runs a user's code, and only training calls it.
"""

import ast
import hashlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from retilid.config import Config
from retilid.errors import RetilidError, explained
from retilid.methods.base import Method, TwoViews
from retilid.methods.encoders import Encoder
from retilid.recipes import METHODS, own_method

MODULE_NAME = "retilid_own_method"  # the `__name__` of a user's file while it runs


def build_method(encoder: Encoder, config: Config) -> Method:
    own = own_method(config.method)
    if own is None:
        return resolve_name(f"retilid.methods.{METHODS[config.method].home}")(encoder, config)

    file, name = own
    files, shapes = source_files(file), _shapes(encoder)
    kind = _find_class(files, name)
    with _errors_in_one_line(files):
        method = kind(encoder, config)
    if getattr(method, "encoder", None) is not encoder or _shapes(encoder) != shapes:
        raise RetilidError(
            f"{name} must pass the encoder to super().__init__ and leave its layers as they are, or its run "
            "could not be opened. Keep new layers beside it."
        )
    method.forward = partial(_checked_forward, method, files)
    return method


def method_digest(method: str) -> str | None:
    """Of a user's class name and source files, wherever they lie. None for a method of the table."""
    own = own_method(method)
    if own is None:
        return None
    file, name = own
    sources = [path.read_bytes().splitlines() for path in source_files(file)]  # with any line endings
    return hashlib.sha256(repr((name, sources)).encode()).hexdigest()


def source_files(file: Path) -> list[Path]:
    """The file, and then the modules in its folder that it imports, at any remove. Nothing is run."""
    files = [file.expanduser().absolute()]
    if not files[0].is_file():
        raise RetilidError(f"The method's file {files[0]} does not exist. Check its path.")
    folder = files[0].parent
    for path in files:  # it grows on the way
        with _errors_in_one_line(files):
            tree = ast.parse(path.read_bytes(), str(path))
        for module in _imported(tree, path.parent, folder):
            found = [module / "__init__.py", module.parent / f"{module.name}.py"]
            files += [other for other in found if other.is_file() and other not in files]
    return files


def _imported(tree: ast.AST, package: Path, folder: Path) -> Iterator[Path]:
    """Where each imported module, and each package above it, would lie if it were the user's own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = folder, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = [folder, package, *package.parents][node.level]
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue
        for name in names:
            parts = name.split(".")
            if parts[0] != "retilid":  # the file may lie in a clone
                yield from (start.joinpath(*parts[: end + 1]) for end in range(len(parts)))


def _find_class(files: list[Path], name: str) -> type[Method]:
    file = files[0]
    if MODULE_NAME in sys.modules:
        raise RetilidError(
            'Loading this file starts a training. Put that under `if __name__ == "__main__":`.'
        )
    with _fresh_imports(files), _errors_in_one_line(files):
        namespace = runpy.run_path(str(file), run_name=MODULE_NAME)

    classes = {key: value for key, value in namespace.items() if isinstance(value, type)}
    methods = [key for key, x in classes.items() if issubclass(x, Method) and x not in (Method, TwoViews)]
    if name not in namespace:
        raise RetilidError(f"{file} has no class {name}. Its methods are: {', '.join(methods) or 'none'}.")
    if name not in methods:
        raise RetilidError(f"{name} in {file} must extend TwoViews or Method, from retilid.methods.base.")
    kind: type[Method] = classes[name]
    if kind.forward is Method.forward:
        raise RetilidError(f"{name} in {file} needs a method forward(self, scans, rng, clock).")
    if issubclass(kind, TwoViews) and kind.forward is TwoViews.forward and kind.loss is TwoViews.loss:
        raise RetilidError(f"{name} in {file} needs a method loss(self, z).")
    return kind


@contextmanager
def _fresh_imports(files: list[Path]) -> Iterator[None]:
    """Let the file import its neighbours as they now are, not as a notebook or another method had them."""
    folder = files[0].parent
    neighbours = [path.relative_to(folder) for path in files[1:] if folder in path.parents]
    names = {path.parts[0].removesuffix(".py") for path in neighbours}

    def take_out() -> dict[str, Any]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.split(".")[0] in names}

    earlier, no_bytecode = take_out(), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # a .pyc file can outlive a quick edit
    try:
        yield
    finally:
        sys.dont_write_bytecode = no_bytecode
        sys.path.remove(str(folder))
        take_out()
        sys.modules.update(earlier)


def _shapes(encoder: Encoder) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in encoder.state_dict().items()}


def _checked_forward(method: Method, files: list[Path], scans: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    with _errors_in_one_line(files):
        result = type(method).forward(method, scans, *rest)
    name = type(method).__name__
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Tensor):
        raise RetilidError(f"{name}.forward must return the loss and the encoder's features.")
    loss, features = result
    if not isinstance(loss, Tensor) or loss.ndim != 0 or not loss.requires_grad:
        raise RetilidError(f"The loss of {name} must be one number, as a tensor that has a gradient.")
    return loss, features


@contextmanager
def _errors_in_one_line(files: list[Path]) -> Iterator[None]:
    """Name the last line of the user's code on the way to an error. In Python, the traceback is its cause."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, MemoryError | RuntimeError) and explained(error):
            raise  # out of memory, which has its own advice
        place, cause = str(files[0]), f"{type(error).__name__}: {error}"
        for frame in traceback.extract_tb(error.__traceback__):
            if Path(frame.filename) in files:
                place = f"{frame.filename}, line {frame.lineno}"
        if isinstance(error, SyntaxError) and error.filename:
            place, cause = f"{error.filename}, line {error.lineno}", f"{type(error).__name__}: {error.msg}"
        raise RetilidError(f"{place}: {' '.join(cause.split())}") from error
