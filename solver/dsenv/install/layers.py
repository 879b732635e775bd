"""`create` in two steps, for a container image: first what the lock fixes, and then the user's own code.

Nothing runs from an image while it is built, so the second step works in place. A new generation would be a copy of the
whole environment there, as layers share no hard links.
"""

from __future__ import annotations

from dataclasses import replace

from dsenv.errors import InputError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import permissions
from dsenv.install.build.source_builds import SourceBuilder
from dsenv.install.create import Creator
from dsenv.install.generations.folder import Generations
from dsenv.install.package_source import downloading, missing_files
from dsenv.install.toolkit import build_settings
from dsenv.install.wheels import WheelInstaller
from dsenv.lock.format.write import dump_lock
from dsenv.lock.model import Lock, own_folders
from dsenv.proof.report import Report
from dsenv.proof.runner import LocalRunner, scratch_folder

LAYERS = ("packages", "code")


def create_layer(creator: Creator, generations: Generations, layer: str) -> Report:
    if layer not in LAYERS:
        raise InputError("bad-request", f"There is no layer {layer!r}.", f"Known: {', '.join(LAYERS)}.")
    return _packages(creator, generations) if layer == "packages" else _code(creator, generations)


def _packages(creator: Creator, generations: Generations) -> Report:
    """Install all but the local folders, and build the ops. The rest of the proof may need those folders."""
    if generations.current:
        raise InputError("bad-request", f"{generations.prefix} exists, and --layer is only for a new image.")
    first = replace(creator, lock=_without_folders(creator.lock), smoke=False)
    report = first.create(generations)
    if not creator.smoke:
        return report
    with scratch_folder() as scratch:
        proof, build = first.build_ops(generations.require_current(), LocalRunner(scratch))
        if creator.lock.request.ds_configs and not build.real_gpu:  # most load it, and they come with the code
            build.prepare_cpu({"cpu_adam": creator.lock.stack.ops["cpu_adam"]})
        return replace(proof.report(build, gaps=["your project: that is left to --layer code"]), prefix=report.prefix)


def _code(creator: Creator, generations: Generations) -> Report:
    lock, progress = creator.lock, creator.context.progress
    creator.check(generations)
    with generations.reserved(progress), reporting_full_disk(), cache.in_use(progress):
        environment = generations.require_current()
        if environment.lock.read_text(encoding="utf-8") != dump_lock(_without_folders(lock)):
            raise InputError("bad-request", f"{generations.prefix} is not what --layer packages made of this lock.")
        names = {package.name for package in own_folders(lock)}
        recipes = [replace(recipe, with_environment=True) for recipe in lock.recipes if recipe.package in names]
        tools = [tool for recipe in recipes for tool in recipe.tools]
        with downloading(creator.source, missing_files(creator.source, list(dict.fromkeys(tools)), progress), progress):
            pass
        build_settings.write(environment, lock, creator.settings(environment))
        wheels = WheelInstaller(environment, lock, creator.source)
        SourceBuilder(creator.context, lock, creator.source, environment, wheels).build_and_install(recipes)
        environment.lock.write_text(dump_lock(lock), encoding="utf-8")
        permissions.open_up(environment.prefix)
        return replace(creator.prove(environment), env=lock.name)


def _without_folders(lock: Lock) -> Lock:
    names = {package.name for package in own_folders(lock)}
    direct = tuple(package for package in lock.direct if package.name not in names)
    return replace(lock, direct=direct, recipes=tuple(recipe for recipe in lock.recipes if recipe.package not in names))
