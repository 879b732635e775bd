"""What `dsenv run` needs to start a command. It imports little, as every run pays for that."""

from __future__ import annotations

import os
import signal


def launcher(prefix: str) -> tuple[str, ...]:
    """Return the words to put before a command to run it in an environment. The command replaces the shell."""
    programs = (f"{folder}/bash" for folder in os.get_exec_path())
    # conda packages' activation scripts often need bash.
    shell = next((program for program in programs if os.access(program, os.X_OK)), "/bin/sh")
    return shell, "-c", '. "$1" && shift && exec "$@"', "dsenv", f"{prefix}/bin/activate"


def start(prefix: str, command: list[str]) -> None:
    """Become the command, in the environment. A Python file that is no program is given to its Python."""
    script = command[0]
    if script.endswith(".py") and os.path.isfile(script) and not ("/" in script and os.access(script, os.X_OK)):
        command = ["python", *command]
    become([*launcher(prefix), *command])


def become(words: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(words[0], words)
