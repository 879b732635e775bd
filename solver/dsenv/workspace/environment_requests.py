"""Work out what to solve for, from the manifest, the previous lock and the command line."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from dsenv.context import Context
from dsenv.errors import ChoiceError, InputError
from dsenv.inputs.manifest import ENVIRONMENT_NAME, Entry, Manifest, laid_over
from dsenv.inputs.rebase import rebased
from dsenv.lock.check.manifest import target_of
from dsenv.lock.choose import DEFAULT
from dsenv.lock.format.read import UNKNOWN_ENV
from dsenv.lock.model import Lock, Locks
from dsenv.machine.target import make_target
from dsenv.model.machine import Target
from dsenv.model.request import Request
from dsenv.resolve.environments import EnvironmentRequest


@dataclass(frozen=True)
class Flags:
    """What the command line says. The request's paths start at the lock's folder."""

    request: Request = field(default_factory=Request)
    # None if it says nothing of the machines. It is offered those that would be taken otherwise.
    choose_target: Callable[[Target | None], Target] | None = None
    names_machines: bool = False
    env: str | None = None
    replaces_inputs: bool = False  # `request` takes the place of the previous lock's inputs, and is not added to them


def requests_from_manifest(
    context: Context, manifest: Manifest, previous: Locks, flags: Flags, base: Path
) -> dict[str, EnvironmentRequest]:
    """Return the environments to solve. With --env, those are that one, and any that the lock lacks."""
    entries = dict(manifest.environments)
    if flags.env and flags.env not in entries:
        hint = f"Add it: dsenv init --env {shlex.quote(flags.env)} --gpu auto"
        error = ChoiceError(UNKNOWN_ENV, f"{manifest.name} has no environment {flags.env!r}.", hint)
        raise error.among(() if flags.choose_target else filter(None, entries))
    if flags.names_machines and not flags.env and len(entries) > 1:
        if previous:
            message = f"{manifest.name} has several environments, and these machines can be those of only one."
            raise ChoiceError(UNKNOWN_ENV, message, "Name one with --env.").among(entries)
        entries = {"": manifest.common}
    env_requests = {}
    for name, entry in entries.items():
        if not flags.env or name == flags.env:
            env_requests[name] = _from_entry(context, manifest, entry, _previous_of(name, previous), flags, base)
        elif previous and name not in previous:
            env_requests[name] = _from_entry(context, manifest, entry, _previous_of(name, previous), Flags(), base)
    return env_requests


def _previous_of(name: str, previous: Locks) -> Lock | None:
    """When a project begins or ceases to name its environments, the pins stay."""
    if name in previous or not previous:
        return previous.get(name)
    return previous.get("") if name else next(iter(previous.values()))


def _from_entry(
    context: Context, manifest: Manifest, entry: Entry, previous: Lock | None, flags: Flags, base: Path
) -> EnvironmentRequest:
    folder = manifest.path.parent.resolve()
    request = laid_over(rebased(entry.request, folder, base), flags.request)
    if flags.replaces_inputs:
        request = flags.request
    target = None
    if not flags.names_machines:
        target = target_of(entry.machines, folder, context.table, previous.target if previous else None)
        for assumption in target.assumptions:
            context.progress.warn(assumption.replace("Pass --driver", f"Set `driver` in {manifest.name}"))
    if flags.choose_target:
        target = flags.choose_target(target)
    assert target
    return EnvironmentRequest(target, request, previous)


def requests_from_lock(context: Context, previous: Locks, flags: Flags) -> dict[str, EnvironmentRequest]:
    """Return the environments to solve where there is no manifest. A new name adds one, with the first one's inputs."""
    if flags.env and not re.fullmatch(ENVIRONMENT_NAME, flags.env, re.ASCII):
        raise InputError("bad-request", f"{flags.env!r} cannot be an environment's name.", "Use letters, digits and -.")
    if flags.env and previous and flags.env not in previous and not flags.choose_target:
        message = f"The lock has no environment {flags.env!r}. To add it, also name its machines."
        raise ChoiceError(UNKNOWN_ENV, message, "Pass --gpu or --machine.").among(filter(None, previous))
    if flags.names_machines and not flags.env and len(previous) > 1:
        message = "The lock has several environments, and these machines can be those of only one."
        raise ChoiceError(UNKNOWN_ENV, message, "Name one with --env.").among(previous)
    env_requests = {}
    for name in [flags.env] if flags.env else list(previous) or [""]:
        own = previous.get(name)
        model = own or next(iter(previous.values()), None)
        request = laid_over(model.request, flags.request) if model and not flags.replaces_inputs else flags.request
        target = own.target if own else None
        if flags.choose_target:
            target = flags.choose_target(target)
        env_requests[name] = EnvironmentRequest(target or make_target(context.table), request, own)
    return env_requests


def kept_beside(env_requests: dict[str, EnvironmentRequest], previous: Locks, manifest: Manifest | None) -> Locks:
    """Return the previous environments that stay as they are. One without a name needs one beside others."""
    if manifest:
        return {
            name: lock for name, lock in previous.items() if name in manifest.environments.keys() - env_requests.keys()
        }
    named = {name or DEFAULT: replace(lock, name=name or DEFAULT) for name, lock in previous.items()}
    return {} if "" in env_requests else {name: lock for name, lock in named.items() if name not in env_requests}
