"""Open the user's own shell in an environment. It is activated last, as start-up files may put another one first."""

from __future__ import annotations

import os
import shutil

from dsenv.errors import InputError
from dsenv.install.environment import Environment
from dsenv.install.launch import become, start
from dsenv.util.files import data_file


def start_shell(environment: Environment) -> None:
    """Become $SHELL. One that cannot read bin/activate gets the variables as `dsenv run` gives them."""
    named = os.environ.get("SHELL") or "/bin/sh"
    shell = shutil.which(named)
    if not shell:
        raise InputError("bad-request", f"SHELL names {named}, which is no program.")
    files, kind = data_file("shells"), os.path.basename(shell)
    if kind not in ("bash", "zsh", "sh", "dash"):
        start(str(environment.prefix), [shell])
    os.environ["_DSENV_ACTIVATE"] = str(environment.home / "bin/activate")
    if kind == "bash":
        become([shell, "--rcfile", str(files / "bashrc"), "-i"])
    name, value = ("ZDOTDIR", files) if kind == "zsh" else ("ENV", files / "shrc")
    os.environ[f"_DSENV_{name}"], os.environ[name] = os.environ.get(name, ""), str(value)
    become([shell, "-i"])
