"""`dsenv attach` and `dsenv detach`. All that the environment gets is one .pth file."""

from __future__ import annotations

import os
from pathlib import Path

from dsenv.attachment.places import Places
from dsenv.attachment.solve import fit_toolchain
from dsenv.attachment.toolchain import Toolchain
from dsenv.context import Context
from dsenv.diagnose.diagnosis import diagnose_output
from dsenv.diagnose.live.environment import INSPECT_PYTHON, LiveEnvironment, inspection_of
from dsenv.errors import InputError, NoFitError, reporting_full_disk
from dsenv.fetch import cache
from dsenv.install import permissions, preflight
from dsenv.install.environment import Environment
from dsenv.install.text_files import files_under, unshare_text
from dsenv.model.machine import Target
from dsenv.proof.checks.probe import Task
from dsenv.proof.ops.build import OpsBuild
from dsenv.proof.prove import save_log
from dsenv.proof.report import Report
from dsenv.proof.runner import LocalRunner, scratch_folder
from dsenv.stack.describe import describe
from dsenv.stack.model import Stack
from dsenv.util import process
from dsenv.util.file_locks import exclusive_lock_on_all_nodes
from dsenv.util.files import drafts_of
from dsenv.util.first_error import first_error
from dsenv.util.progress import SILENT

_IMPORT_SECONDS = 300
_BUSY = ".dsenv-attaching"


def attach(context: Context, python: str, target: Target, folder: Path | None, *, smoke: bool) -> Report:
    """Install and prove a toolchain. If the proof fails, the environment is left as it was."""
    environment = LiveEnvironment.of(python)
    if environment.is_dsenvs:
        message = f"dsenv made {environment.prefix}, so it has a toolchain already."
        raise InputError("bad-request", message, "`dsenv create` restores it.")
    preflight.check_platform(target)
    problem, answer = fit_toolchain(context, environment, target)
    stack, places = describe(problem, answer), Places(environment)
    hook = places.hook()
    with exclusive_lock_on_all_nodes(hook.with_name(_BUSY), str(environment.prefix), context.progress):
        before = places.attached()
        folder = (folder or (before.prefix.parent if before else places.usual_folder)).resolve()
        place = places.free_place(folder, before)
        preflight.check_folder(place)
        libstdcxx = _libstdcxx_of_torch(context, environment)
        toolchain = Toolchain.solve(context, environment, problem, stack)
        if before and before.prefix.parent == folder and toolchain.is_in(before):
            return _prove(context, environment, before, stack, target, smoke=smoke)
        for leftover in places.toolchains(folder):
            if leftover != before:
                leftover.remove()
        is_proven = False
        with places.noting(hook, folder):
            try:
                with reporting_full_disk(), cache.in_use(context.progress):
                    toolchain.install(context, place, libstdcxx)
                unshare_text(files_under(place.prefix))
                permissions.open_up(place.prefix)
                places.point_at(hook, place)
                report = _prove(context, environment, place, stack, target, smoke=smoke)
                is_proven = not report.failed
            finally:
                places.point_at(hook, place if is_proven else before)
                if unused := before if is_proven else place:
                    places.remove(unused)
    return report


def detach(python: str) -> Path | None:
    """Remove the hook and the toolchain. Return the toolchain's folder, else the hook, or None if neither was there."""
    places = Places(LiveEnvironment.of(python))
    attached = places.attached()
    toolchains = places.toolchains(attached.prefix.parent if attached else places.usual_folder)
    removed = [attached.prefix] if attached else [toolchain.prefix for toolchain in toolchains if toolchain.is_ours]
    removed += [*places.hooks(), *places.notes()]
    if not removed:
        return None
    # Taking the lock also clears away the one that a killed `attach` has left.
    with exclusive_lock_on_all_nodes(places.hook().with_name(_BUSY), python, SILENT):
        for hook in places.hooks():
            hook.unlink()
        for toolchain in toolchains:
            places.remove(toolchain)
        for note in (*places.notes(), *drafts_of(places.hook())):
            note.unlink()
    return removed[0]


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
    """Run the proof with the environment's own Python, and so through the hook."""
    if not smoke:
        return Report(prefix=place.prefix, stack=stack)
    with scratch_folder() as scratch:
        runner = LocalRunner(scratch, {"PYTHONDONTWRITEBYTECODE": "1", "TRITON_CACHE_DIR": str(scratch)})
        build = OpsBuild(environment.python, Task(ops=dict(stack.ops)), runner, context.progress)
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
