"""Carry the object files of a smoke build through the cache to the next environment that can use them.

They are not taken on trust: before an environment links one, it checks the object's key and hash.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from dsenv.install.build_settings import toolchain_digest
from dsenv.install.environment import Environment
from dsenv.lock.model import Lock
from dsenv.util.files import cache_dir


def copy_to_environment(environment: Environment, lock: Lock) -> None:
    with contextlib.suppress(OSError):  # there may be none
        os.utime(_folder(lock))  # pruning goes by last use
        shutil.copytree(_folder(lock), environment.kept_ops, dirs_exist_ok=True)


def copy_to_cache(environment: Environment, lock: Lock) -> None:
    with contextlib.suppress(OSError):
        shutil.copytree(environment.kept_ops, _folder(lock), dirs_exist_ok=True)


def _folder(lock: Lock) -> Path:
    return cache_dir() / "ops" / toolchain_digest(lock)
