"""Make a virtual environment with pip in it, also on Debian, whose Python comes without ensurepip."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import venv


def main(folder: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("dsenv needs Python 3.10 or newer. Name one: make PYTHON=python3.12")
    if importlib.util.find_spec("ensurepip"):
        venv.create(folder, symlinks=True, with_pip=True)
    elif importlib.util.find_spec("pip"):
        venv.create(folder, symlinks=True)
        subprocess.run([sys.executable, "-m", "pip", "--python", f"{folder}/bin/python", "install", "pip"], check=True)
    else:
        sys.exit("This Python has neither ensurepip nor pip. On Debian and Ubuntu: apt install python3-venv")


if __name__ == "__main__":
    main(sys.argv[1])
