"""Carry the ops that a smoke build compiled through the cache to the next environment that can use it."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from dsenv.install.environment import Prefix
from dsenv.install.toolchain import toolchain_digest
from dsenv.lock.model import Lock
from dsenv.util.files import cache_dir


def _folder(lock: Lock) -> Path:
    return cache_dir() / "ops" / toolchain_digest(lock)


def lend(prefix: Prefix, lock: Lock) -> None:
    """Neither is taken on trust: the environment checks an object's key and hash, and Python a source's time."""
    with contextlib.suppress(OSError):
        os.utime(_folder(lock))  # pruning goes by last use
        shutil.copytree(_folder(lock) / "ops", prefix.ops, dirs_exist_ok=True)


def collect(prefix: Prefix, lock: Lock) -> None:
    with contextlib.suppress(OSError):
        _folder(lock).mkdir(parents=True, exist_ok=True)
        shutil.copytree(prefix.ops, _folder(lock) / "ops", dirs_exist_ok=True)
