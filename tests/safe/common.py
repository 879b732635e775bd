"""What the tests of the safe defaults share."""

from pathlib import Path

import dsenv
from tests.support.commands import cli, run, write
from tests.support.packages import source_tree
from tests.support.registry import PYTHON

TARGET = ("--gpu", "a100", "--driver", "550.54.15", "--python", PYTHON)
SECRET = "Dummy7Secret9x4Qz"
PACKAGES = Path(f".dsenv/lib/python{PYTHON}/site-packages")


def solve_here(*arguments, **options):
    return cli("solve", *TARGET, *arguments, "-o", "env.lock", **options)


def locked(name):
    """The package of that name in env.lock, or None."""
    lock = dsenv.read_lock("env.lock")
    return next((one for one in (*lock.python_packages, *lock.conda) if one.name == name), None)


def folder_package(folder, name, version="1.0", requires=(), files=None):
    for path, text in source_tree(name, version, requires, files).items():
        write(Path(folder, path), text)
    return Path(folder).absolute()


def version_in_use(module, prefix=".dsenv"):
    code = f"import {module}; print({module}.__version__)"
    return run(f"{prefix}/bin/python", "-c", code, status=None).stdout.strip() or None
