"""Put into a bundle what `create` has compiled for its lock, so that the other machine need not."""

from __future__ import annotations

from pathlib import Path

from dsenv.bundle import trees
from dsenv.bundle.archive import BUILT
from dsenv.errors import NoFitError
from dsenv.install.build.cache import BuildCache, copy_into
from dsenv.install.build.keys import plan_build
from dsenv.install.package_source import PackageSource
from dsenv.install.toolkit.build_settings import toolchain_digest
from dsenv.lock.model import Lock
from dsenv.util.progress import Progress


def pack_built(lock: Lock, source: PackageSource, scratch: Path, progress: Progress) -> Path:
    """Return a tar of the built wheels and the ops' object files. Refuse if one that could be kept is missing."""
    cache, toolchain = BuildCache(progress), toolchain_digest(lock)
    files = {f"ops/{toolchain}/{name}": path for name, path in cache.ops(toolchain).items()}
    if not files:
        progress.warn("DeepSpeed's ops have not been compiled here for this lock, so the other machine compiles them.")
    missing = []
    for build in (plan_build(recipe, lock, source) for recipe in lock.recipes):
        if wheel := cache.find_wheel(build.keys):
            files["/".join(wheel.parts[-4:])] = wheel
        elif build.key:
            missing.append(build.recipe.package)
        elif build.recipe.minutes:
            progress.warn(f"{build.recipe.package} depends on a folder's content, so the other machine compiles it.")
    if missing:
        message = f"{' and '.join(missing)} must be built before --built can pack that."
        raise NoFitError("not-built", message, "Run `dsenv create` with this lock first.")
    folder = scratch / "built"
    folder.mkdir()
    for name, path in files.items():
        copy_into(folder, name, path)
    trees.pack_tree(folder, files, scratch / BUILT)
    return scratch / BUILT
