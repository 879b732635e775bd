"""`dsenv solve` and `dsenv plan`, for a lock file and the project around it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.inputs.manifest import Manifest, find_manifest, read_manifest
from dsenv.inputs.root import LOCK, MANIFEST, find_root, has_dsenv_table
from dsenv.lock.check.manifest import behind_manifest, manifest_of
from dsenv.lock.model import Locks
from dsenv.lock.own_inputs import check_may_solve_from
from dsenv.resolve.environments import EnvironmentRequest, Upgrade, solve_environments
from dsenv.util.text import short_list
from dsenv.workspace.environment_requests import Flags, kept_beside, requests_from_lock, requests_from_manifest


def manifest_for(output: Path | None, files: tuple[str, ...]) -> Manifest | None:
    """Return the manifest for a solve that writes `output`, and that was given the input `files`.

    Another lock than the project's, once it exists, keeps its own inputs.
    """
    if output and (governing := manifest_of(output)):
        return governing
    for name in files:
        if Path(name).suffix == ".toml" and Path(name).is_file() and has_dsenv_table(name):
            return read_manifest(Path(name).absolute(), {})
        if Path(name).name == MANIFEST:
            raise InputError("bad-request", f"{name} is a manifest, and no input file.", "Run dsenv in its folder.")
    if output and output.is_file() and output.stat().st_size:
        return None
    return find_manifest(Path(find_root()))


def base_of(output: Path | None) -> Path:
    """Return the folder where the lock's paths start."""
    if output and (output.is_file() or not output.exists()):  # not a pipe or a device
        return output.resolve().parent
    return Path.cwd()


def solve_for_file(
    context: Context, path: Path | None, previous: Locks, manifest: Manifest | None, flags: Flags, upgrade: Upgrade
) -> Locks:
    """Solve as `dsenv solve -o PATH` does, and return the locks to write there. The `previous` ones lend their pins."""
    base = base_of(path)
    locks = solve_over(context, previous, manifest, flags, base, upgrade)
    is_governed = path and manifest and path.resolve() == manifest.path.resolve().with_name(LOCK)
    if manifest and is_governed:
        warn_if_behind(context, locks, manifest)
    if not any(lock.request.ds_configs for lock in locks.values()):
        _mention_ds_configs(context, manifest)
    return locks


def solve_over(
    context: Context, previous: Locks, manifest: Manifest | None, flags: Flags, base: Path, upgrade: Upgrade
) -> Locks:
    """Return all environments of the new lock, in the manifest's order or else in the previous one."""
    env_requests = requests_for(context, previous, manifest, flags, base)
    kept = kept_beside(env_requests, previous, manifest)
    # Format 1 lacks what the newer one says of each package.
    env_requests |= {
        name: EnvironmentRequest(lock.target, lock.request, lock) for name, lock in kept.items() if not lock.has_links
    }
    kept = {name: lock for name, lock in kept.items() if name not in env_requests}
    if previous and not manifest and not flags.replaces_inputs:
        for env_request in env_requests.values():
            lock = env_request.previous or next(iter(previous.values()))
            check_may_solve_from(lock, base, context.drafts, flags.request)
    env_requests = {
        name: replace(env_request, beside=tuple(previous.values())) for name, env_request in env_requests.items()
    }
    locks = kept | solve_environments(context, env_requests, kept, base, upgrade)
    order = [*(manifest.environments if manifest else previous), *locks]
    return {name: locks[name] for name in order if name in locks}


def requests_for(
    context: Context, previous: Locks, manifest: Manifest | None, flags: Flags, base: Path
) -> dict[str, EnvironmentRequest]:
    if manifest:
        env_requests = requests_from_manifest(context, manifest, previous, flags, base)
    else:
        env_requests = requests_from_lock(context, previous, flags)
    named = tuple(context.site_flags.indexes) if context.site_flags else ()
    if manifest:  # for one that it declares, the flag only gives the address
        named = tuple(
            name
            for name in named
            if not any(name in env_request.request.indexes for env_request in env_requests.values())
        )
    for name, env_request in env_requests.items():  # each index that the command line names is searched
        indexes = tuple(dict.fromkeys((*env_request.request.indexes, *named)))
        env_requests[name] = replace(env_request, request=replace(env_request.request, indexes=indexes))
    return env_requests


def warn_if_behind(context: Context, locks: Locks, manifest: Manifest) -> None:
    if behind := next(behind_manifest(locks, manifest, context.table), None):
        context.progress.warn(
            f"The lock now differs from its manifest, and the next solve undoes that: {behind[1]}. "
            f"To keep a change, use `dsenv add` or edit {manifest.name}."
        )


def _mention_ds_configs(context: Context, manifest: Manifest | None) -> None:
    from dsenv.inputs.source.entries import find_ds_configs

    if found := find_ds_configs(Path.cwd()):
        where = f"under `ds-config` in {manifest.name}" if manifest else "with --ds-config FILE"
        context.progress.warn(
            f"This project has a DeepSpeed config ({short_list(found)}), and none is named. "
            f"Name the one that you train with {where}, so that its ops are built and it is proven."
        )
