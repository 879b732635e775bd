"""Carry the object files of a proof through the build cache to the next environment that can use them.

Before an environment links one, it checks the object's key and hash.
"""

from __future__ import annotations

import contextlib

from dsenv.install.build.cache import BuildCache, copy_into, object_files
from dsenv.install.environment import Environment
from dsenv.install.toolkit.build_settings import toolchain_digest
from dsenv.lock.model import Lock


def copy_to_environment(cache: BuildCache, environment: Environment, lock: Lock) -> None:
    for name, path in cache.ops(toolchain_digest(lock)).items():
        with contextlib.suppress(OSError):  # it is then compiled
            copy_into(environment.kept_ops, name, path)


def copy_to_cache(cache: BuildCache, environment: Environment, lock: Lock) -> None:
    cache.keep_ops(toolchain_digest(lock), object_files(environment.kept_ops))
