"""Give a command that names no inputs those of the project in this folder."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dsenv.context import Context
from dsenv.errors import DsenvError
from dsenv.inputs.manifest import default_files
from dsenv.inputs.rebase import rebased
from dsenv.model.request import Request
from dsenv.util.text import short_list
from dsenv.workspace.environment_requests import Flags, requests_from_lock


def with_project(context: Context, flags: Flags, base: Path) -> tuple[Flags, tuple[str, ...]]:
    """Return the flags with what was found, and lines that tell of it. The flags' paths start at `base`.

    What the flags say of the project replaces what was found of that kind.
    """
    given = flags.request
    here = Path.cwd()
    if given.files or given.requirements or given.editables or given.conda:
        return flags, _unread(given, here)
    from dsenv.inputs.source.discover import discover

    named = [os.path.relpath(base / name, here) for name in given.entries]
    found = discover(here, named, context.table.packages.owners)
    own = rebased(found.request, here, base)
    request = replace(
        given,
        files=own.files,
        editables=own.editables,
        extras=tuple(dict.fromkeys((*own.extras, *given.extras))),
        entries=own.entries,
        ds_configs=given.ds_configs or own.ds_configs,
        notes=given.notes or own.notes,
        as_of=given.as_of or own.as_of,
    )
    if found.freezes and request.entries:
        freezes = rebased(Request(files=found.freezes), here, base).files
        request = _without_broken_freezes(context, replace(flags, request=request), freezes, base)
    return replace(flags, request=request), tuple(_lines(rebased(request, base, here), found.passed_over))


def _unread(given: Request, here: Path) -> tuple[str, ...]:
    """Return a line on what the project here has, and the inputs that were named leave out."""
    unread: list[str] = []
    if not given.files and not given.editables:
        with suppress(DsenvError):
            unread += default_files(here)
    if not given.entries:
        unread += sorted(path.name for path in here.glob("*train*.py"))
    if not unread:
        return ()
    return (f"Not read, as you name the inputs yourself: {short_list(unread)} (see -r and --entry).",)


def _without_broken_freezes(context: Context, flags: Flags, freezes: tuple[str, ...], base: Path) -> Request:
    """A freeze tells what once lay in its author's environment. If that cannot be installed, it is only a note."""
    from dsenv.resolve.solve import contradicts_itself

    request = flags.request
    [env_request] = requests_from_lock(context, {}, flags).values()
    try:
        if not contradicts_itself(context, env_request.target, request, base):
            return request
    except DsenvError:  # the solve will tell
        return request
    context.progress.warn(
        f"The pins in {' and '.join(freezes)} cannot all be installed together. So they are only preferred, and what "
        f"the code imports is installed. To see the conflict, pass -r {shlex.quote(freezes[0])}."
    )
    files = tuple(name for name in request.files if name not in freezes)
    return replace(request, files=files, notes=(*request.notes, *freezes))


def _lines(request: Request, passed_over: tuple[str, ...]) -> Iterator[str]:
    taken = {
        "requirements": [*request.files, *(f"the extra {extra}" for extra in request.extras)],
        "installed in place": request.editables,
        "entry scripts": request.entries,
        "DeepSpeed config": request.ds_configs,
        "preferred pins": request.notes,
        "preferred releases": [f"those of {request.as_of}"] if request.as_of else [],
        "passed over": passed_over,
    }
    if request.files or request.entries:
        yield "Read from this folder (--no-project leaves it out):"
        yield from (f"  {title}: {', '.join(values)}" for title, values in taken.items() if values)
    if request.files and not request.entries:
        yield "  No entry script was found, so no code is read. Name one with --entry FILE."
