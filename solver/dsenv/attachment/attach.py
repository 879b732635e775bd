"""`dsenv attach` and `dsenv detach`. All that the environment gets is one .pth file."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from dsenv.attachment.fit import fit_toolchain
from dsenv.attachment.toolchain import Toolchain, code_folder
from dsenv.context import Context
from dsenv.doctor.diagnosis import diagnose_output
from dsenv.doctor.live.environment import INSPECT_PYTHON, LiveEnvironment, inspection_of
from dsenv.errors import InputError, NoFitError, SurroundingsError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import permissions, preflight
from dsenv.install.environment import Environment
from dsenv.model.machine import Target
from dsenv.smoke.build import SmokeBuild
from dsenv.smoke.probe import Task
from dsenv.smoke.proof import save_log
from dsenv.smoke.report import Report
from dsenv.smoke.runner import LocalRunner, scratch_folder
from dsenv.stack.describe import describe
from dsenv.stack.model import Stack
from dsenv.util import process
from dsenv.util.file_locks import exclusive_lock_on_all_nodes
from dsenv.util.files import write_atomically
from dsenv.util.first_error import first_error

HOOK_FILE = "0-dsenv-attached.pth"
_FOLDER = "dsenv-toolchain"
_IMPORT_SECONDS = 300
# A folder that was deleted by hand must not make every start of Python complain.
_HOOK = """\
# Written by `dsenv attach`. `dsenv detach` removes it, and the toolchain.
{code}
import importlib.util; importlib.util.find_spec("_dsenv_attached") and __import__("_dsenv_attached").apply()
"""


def attach(context: Context, python: str, target: Target, folder: Path | None, *, smoke: bool) -> Report:
    """Install and prove a toolchain. If the proof fails, the environment is left as it was."""
    environment = LiveEnvironment.of(python)
    if environment.is_dsenvs:
        message = f"dsenv made {environment.prefix}, so it has a toolchain already."
        raise InputError("bad-request", message, "`dsenv create` restores it.")
    preflight.check_platform(target)
    problem, answer = fit_toolchain(context, environment, target)
    stack, hook = describe(problem, answer), _hook_file(environment)
    with exclusive_lock_on_all_nodes(hook.with_name(".dsenv-attaching"), str(environment.prefix), context.progress):
        before = _attached_place(hook)
        parent = folder or (before.prefix.parent if before else environment.prefix / _FOLDER)
        place = Environment(parent.resolve() / ("b" if before and before.prefix.name == "a" else "a"))
        preflight.check_folder(place)
        libstdcxx = _libstdcxx_of_torch(context, environment)
        toolchain = Toolchain.solve(context, environment, problem, stack)
        if before and before.prefix.parent == place.prefix.parent and toolchain.is_in(before):
            return _prove(context, environment, before, stack, target, smoke=smoke)
        is_proven = False
        try:
            with reporting_full_disk(), cache.in_use(context.progress):
                toolchain.install(context, place, libstdcxx)
            permissions.open_up(place.prefix)
            _point_at(hook, place)
            report = _prove(context, environment, place, stack, target, smoke=smoke)
            is_proven = not report.failed
        finally:
            _point_at(hook, place if is_proven else before)
            _remove(before if is_proven else place)
    return report


def detach(python: str) -> Path | None:
    """Remove the hook and the toolchain. Return the toolchain's folder, or None if there was nothing to remove."""
    environment = LiveEnvironment.of(python)
    hooks = [hook for folder in _own_site_packages(environment) if (hook := folder / HOOK_FILE).exists()]
    place = _attached_place(hooks[0]) if hooks else None
    parent = place.prefix.parent if place else environment.prefix / _FOLDER
    was_there = bool(hooks) or parent.is_dir()
    for hook in hooks:
        hook.unlink()
    for name in "ab":  # a killed `attach` may have left either
        _remove(Environment(parent / name))
    return parent if was_there else None


def _own_site_packages(environment: LiveEnvironment) -> list[Path]:
    """A venv may also see the folders of the Python that it was made from, which others share."""
    folders = [Path(entry) for entry in environment.path if entry.endswith("-packages") and os.path.isdir(entry)]
    own = [folder for folder in folders if folder.is_relative_to(environment.prefix)]
    of_user = [folder for folder in folders if ".local" in folder.parts and folder not in own]
    return own + of_user if not (environment.prefix / "pyvenv.cfg").exists() else own


def _hook_file(environment: LiveEnvironment) -> Path:
    folders = _own_site_packages(environment)
    for folder in sorted(folders, key=lambda folder: not (folder / HOOK_FILE).exists()):
        if os.access(folder, os.W_OK):
            return folder / HOOK_FILE
    message = f"dsenv must add one file to the site-packages of {environment.python}, and cannot write there."
    hint = "Make a venv over it, with `python -m venv --system-site-packages`, and attach to that."
    raise SurroundingsError("permission-denied", message, hint)


def _attached_place(hook: Path) -> Environment | None:
    found = re.search(r"(?m)^(/.+)/dsenv/python/code$", hook.read_text("utf-8", "replace")) if hook.exists() else None
    return Environment(Path(found[1])) if found else None


def _point_at(hook: Path, place: Environment | None) -> None:
    if place:
        write_atomically(hook, _HOOK.format(code=code_folder(place)))
    else:
        hook.unlink(missing_ok=True)


def _remove(place: Environment | None) -> None:
    if place:
        place.remove()
        with contextlib.suppress(OSError):  # it holds more
            place.prefix.parent.rmdir()


def _libstdcxx_of_torch(context: Context, environment: LiveEnvironment) -> Path | None:
    """Return the libstdc++ that torch loads without dsenv's. Refuse an environment whose torch does not import."""
    with context.progress.step("Importing torch"), scratch_folder() as scratch:
        variables = os.environ | {"DSENV_DETACHED": "1"}
        command = (environment.python, "-B", INSPECT_PYTHON, "torch")
        result = process.run(command, env=variables, cwd=scratch, timeout=_IMPORT_SECONDS, merge=True)
    if not result.ok:
        error = first_error(result.output) or result.why_it_failed()
        message = f"torch does not import there, which no toolchain mends: {error}"
        raise NoFitError("cannot-attach", message, f"Run `dsenv doctor --python {environment.python}`.")
    return next((Path(path) for path in inspection_of(result)["libraries"] if "libstdc++" in path), None)


def _prove(
    context: Context, environment: LiveEnvironment, place: Environment, stack: Stack, target: Target, *, smoke: bool
) -> Report:
    """Run the smoke build with the environment's own Python, and so through the hook."""
    if not smoke:
        return Report(prefix=place.prefix, stack=stack)
    with scratch_folder() as scratch:
        runner = LocalRunner(scratch, {"PYTHONDONTWRITEBYTECODE": "1", "TRITON_CACHE_DIR": str(scratch)})
        build = SmokeBuild(environment.python, Task(ops=dict(stack.ops)), runner, context.progress)
        build.run([gpu.capability for gpu in target.gpus], use_gpu=True)
    return Report(
        prefix=place.prefix,
        stack=stack,
        steps=tuple(build.steps.values()),
        level=build.level(),
        not_proven=(*build.not_proven(), "your other packages: `dsenv doctor` imports them"),
        error=first_error(build.failed_output),
        findings=diagnose_output(context.table, build.failed_output),
        log=save_log(build.output, "attach"),
        kept_previous=bool(build.failed_output),
    )
