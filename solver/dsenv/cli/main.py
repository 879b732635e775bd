"""Where the program starts. A plain `dsenv run` takes a short cut, as it is paid for with every command."""

from __future__ import annotations

import gc
import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        _run_if_plain(sys.argv[2:])
    _open_closed_streams()
    os.umask(os.umask(0o077) & 0o077)  # dsenv must be able to use what it has made
    gc.set_threshold(100_000)  # a solve makes millions of small objects, and next to no cycles
    if "solve" in sys.argv[1:3]:
        from dsenv.cli.redirect import put_lock_back

        put_lock_back()
    from dsenv.cli.errors import run_guarded
    from dsenv.cli.group import dsenv

    run_guarded(dsenv, "dsenv")


def _open_closed_streams() -> None:
    """A closed stream's number would go to the next file that is opened, and with it all that is printed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            stream = open(os.devnull, mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
        if mode == "w" and stream.errors == "strict":  # a path or a name may not fit the locale
            stream.reconfigure(errors="backslashreplace")


def _run_if_plain(words: list[str]) -> None:
    """Become the command, if there is no option but -p and the environment is known to be up to date. Else return."""
    from dsenv.inputs.root import PREFIX, find_root
    from dsenv.install.launch import start
    from dsenv.workspace import verdicts

    prefix = ""
    if len(words) > 2 and words[0] in ("-p", "--prefix"):
        prefix, words = words[1], words[2:]
    command = words[1:] if words[:1] == ["--"] else words
    if not command or (command is words and words[0].startswith("-")):
        return
    try:
        prefix = os.path.abspath(prefix or f"{find_root()}/{PREFIX}")
        generation = os.path.realpath(f"{prefix}/.generations/current")
    except OSError:
        return
    note = verdicts.load(generation, os.path.realpath(os.path.dirname(prefix)))
    if note is not None:
        if note:
            print(f"note: {note}", file=sys.stderr, flush=True)
        start(generation, command)
