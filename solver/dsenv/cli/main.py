"""Where the program starts. A plain `dsenv run` takes a short cut, as it is paid for with every command."""

from __future__ import annotations

import gc
import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        _run_if_plain(sys.argv[2:])
    gc.set_threshold(100_000)  # a solve makes millions of small objects, and next to no cycles
    from dsenv.cli.commands import dsenv
    from dsenv.cli.errors import run_guarded

    run_guarded(dsenv, "dsenv")


def _run_if_plain(words: list[str]) -> None:
    """Become the command, if there is no option but -p and the environment is known to be up to date. Else return."""
    from dsenv.install.launch import start
    from dsenv.project.root import PREFIX, find_root
    from dsenv.workspace import verdicts

    prefix = ""
    if len(words) > 2 and words[0] in ("-p", "--prefix"):
        prefix, words = words[1], words[2:]
    command = words[1:] if words[:1] == ["--"] else words
    if not command or (command is words and words[0].startswith("-")):
        return
    try:
        generation = os.path.realpath(f"{prefix or f'{find_root()}/{PREFIX}'}/.generations/current")
    except OSError:
        return
    if verdicts.load(generation) == "":
        start(generation, command)
