"""Read the files that a lock names, without showing what is in them.

A lock from a pull request can name any file, such as ~/.netrc. So only a file that plainly is one of the project's
inputs is ever quoted.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dsenv.errors import InputError
from dsenv.inputs.ds_config import read_ds_config
from dsenv.inputs.read import Inputs, read_inputs
from dsenv.inputs.root import top_of
from dsenv.lock.format.schema import INPUT_LISTS
from dsenv.lock.model import Lock, python_of
from dsenv.model.request import Request
from dsenv.table.settings import DsConfig
from dsenv.util.text import noting_reads
from dsenv.util.variables import VARIABLE

_INPUT_NAME = re.compile(
    r".*/(pyproject\.toml|setup\.(py|cfg)|uv\.lock"
    r"|[^/]*(requirements|constraints)[^/]*(/[^/]+)?\.(txt|in)"
    r"|[^/]*(environment|conda)[^/]*\.ya?ml"
    r"|([^/]*(deepspeed|accelerate|zero)|ds[_.-]?)[^/]*\.(h?json|ya?ml))"
)
_STARTS_AN_ADDRESS = re.compile(rf"([\w.\[\], -]+@ *)?(git\+)?{VARIABLE}(/[^$]*)?")


@dataclass(frozen=True)
class OwnInputs:
    inputs: Inputs
    may_quote: bool  # no file is in doubt, and no requirement has a variable


def read_own_inputs(lock: Lock, base: Path, drafts: Mapping[Path, str] | None = None) -> OwnInputs:
    """Read the lock's inputs from `base`. An InputError from here can be shown."""
    with _without_quoting(base, "-r") as paths:
        inputs = read_inputs(lock.request, base, lock.target.platform, None, drafts, python_of(lock))
    has_variables = any(entry.written for entry in inputs.declared)
    is_known = inputs.digest == lock.inputs_digest  # whoever wrote the lock has read these very requirements
    return OwnInputs(inputs, not has_variables and (is_known or not _in_doubt(paths, base)))


def read_own_config(name: str, base: Path) -> DsConfig:
    """Read one of a lock's DeepSpeed configs. An InputError from here can be shown."""
    with _without_quoting(base, "--ds-config"):
        return read_ds_config(name, base)


def readable_configs(lock: Lock, base: Path) -> list[DsConfig]:
    configs = []
    for name in lock.request.ds_configs:
        with suppress(InputError):  # the lock is then stale
            configs.append(read_own_config(name, base))
    return configs


def _is_an_address(text: str) -> bool:
    """Whether the input's one variable starts an address or a path. A bare word would go to an index as a name."""
    filled = os.path.expandvars(text)
    return bool(_STARTS_AN_ADDRESS.fullmatch(text)) and ("/" in filled or filled == text)


def check_may_solve_from(lock: Lock, base: Path, drafts: Mapping[Path, str], named: Request | None = None) -> None:
    """Refuse to take over a variable, a hidden file or one outside the project, unless it plainly is an input.

    A solve quotes its inputs, and asks the indexes for the names in them. What the user has just `named` is theirs.
    """
    confirmed = {text for key in INPUT_LISTS for text in getattr(named, key, ())}
    texts = [text for key in INPUT_LISTS for text in getattr(lock.request, key)]
    for text in texts:
        if "${" in text and text not in confirmed and not _is_an_address(text):
            message = f"The lock's input {text!r} has a variable, whose value would be sent or written down."
            raise InputError("unconfirmed-input", message, "If it is yours, name it on the command line again.")
    for name in lock.request.ds_configs:
        if _is_out_of_sight(base / name, base) and name not in confirmed:
            read_own_config(name, base)
    names = {*lock.request.files, *lock.request.constraint_files} - confirmed
    unseen = {(base / name).resolve() for name in names if _is_out_of_sight(base / name, base)} - drafts.keys()
    if not unseen:
        return
    inputs = read_own_inputs(lock, base, drafts).inputs
    locked = {package.name for package in (*lock.python_packages, *lock.conda)}
    if inputs.digest != lock.inputs_digest:
        for path in sorted(unseen):
            own = {entry.name for entry in inputs.declared if Path(entry.location.file).resolve() == path}
            if own and own.isdisjoint(locked):
                message = f"The lock names {path} as an input, and that file asks for none of the lock's packages."
                raise InputError("unconfirmed-input", message, f"If it is yours, name it: -r {shlex.quote(str(path))}")


@contextmanager
def _without_quoting(base: Path, option: str) -> Iterator[list[Path]]:
    """Yield the files that are read. If one of them is in doubt, an error loses its details."""
    with noting_reads() as paths:
        try:
            yield paths
        except InputError as error:
            if not (doubtful := _in_doubt(paths, base)):
                raise
            name = shlex.quote(os.path.relpath(doubtful[0]))
            message = f"{name} cannot be read as an input. If it is yours, `dsenv plan {option} {name}` tells why."
            raise InputError(error.code, message) from None


def _in_doubt(paths: list[Path], base: Path) -> list[Path]:
    return [path for path in paths if path.exists() and not (_has_input_name(path) and _is_in_sight(path, base))]


def _is_out_of_sight(path: Path, base: Path) -> bool:
    return not _is_in_sight(path, base) and not _has_input_name(path)


def _has_input_name(path: Path) -> bool:
    return bool(_INPUT_NAME.fullmatch(str(path.resolve()).lower()))


def _is_in_sight(path: Path, base: Path) -> bool:
    """Return whether the file lies in the project, and not in a hidden place such as .git or .env."""
    parts = Path(os.path.relpath(path.resolve(), top_of(str(base)))).parts
    return not any(part.startswith(".") for part in parts)
