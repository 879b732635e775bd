"""Where a project's environment lies: in its .dsenv, or where that links to. The project may be renamed or copied."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

import platformdirs

from dsenv.errors import InputError
from dsenv.fetch.git import run_git
from dsenv.inputs.root import LOCK, PREFIX
from dsenv.install.environment import Environment
from dsenv.install.generations import jobs
from dsenv.install.generations.folder import Generations
from dsenv.install.preflight import why_unusable
from dsenv.install.state import read_origin
from dsenv.install.toolkit.build_settings import made_as
from dsenv.util.progress import Progress


def generations_to_change(prefix: str | Path, progress: Progress) -> Generations:
    """Return the environment at `prefix`, once that is a place of the project's own that compilers can use."""
    generations = Generations.at(prefix)
    named, current = generations.named, generations.current
    if named.name != PREFIX:
        return generations
    former = former_place(generations, current) if current else None
    if generations.link and former and former != named and (former.is_symlink() or generations.is_link_a_copy):
        progress.warn(f"This is a copy of the project that {generations.prefix} belongs to. It gets a new environment.")
        named.unlink()
    if not named.is_symlink() and why_unusable(named) and (current or not named.exists()):
        _move_out(named, progress)
    return Generations.at(named)


def _move_out(named: Path, progress: Progress) -> None:
    """Replace the folder, if there is one, by a link to a place among the user's data."""
    label = re.sub(r"[^\w-]+", "-", named.parent.name)[:40]
    place = platformdirs.user_data_path("dsenv") / f"{label}-{os.urandom(4).hex()}"
    if why_unusable(place) or not named.parent.is_dir():
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    if named.exists():
        jobs.refuse_while_used(Environment(named))
        shutil.move(named, place)
    if link_from(named, place):
        progress.warn(
            f"Compilers cannot use the path of {PREFIX} here. So it is a link, and the environment is {place}."
        )


def link_from(link: Path, place: Path) -> bool:
    """Make the link, and keep git from taking it. Return False where the project cannot have one."""
    try:
        link.symlink_to(place)
        Generations.at(link).note_link()
        if run_git(link.parent, "-c", "core.fsmonitor=false", "check-ignore", "-q", link.name).status == 1:
            excluded = link.parent / run_git(link.parent, "rev-parse", "--git-path", "info/exclude").stdout.strip()
            excluded.parent.mkdir(exist_ok=True)
            with excluded.open("a") as stream:
                stream.write(f"\n{link.name}\n")
    except OSError:
        pass
    return link.is_symlink()


def former_place(generations: Generations, environment: Environment) -> Path | None:
    """Return the path that the environment was made as, if it or its project has been moved or copied since."""
    if made_as(environment) != environment.home:
        return made_as(environment)
    owner, named = environment.project, generations.named
    if named.is_symlink() and not owner.is_relative_to(named.parent):
        link = owner / PREFIX
        if not owner.exists() or (link.is_symlink() and link.resolve() == generations.prefix):
            return link
    return None


def require_in_place(generations: Generations) -> None:
    """Refuse an environment whose own paths lead nowhere."""
    former = made_as(generations.require_current())
    if not former.exists():
        message = f"The environment was made as {former}, and does not work in another place."
        raise InputError("no-environment", message, "Run `dsenv sync` once.")


def lock_file_of(generations: Generations, environment: Environment) -> Path | None:
    """Return the lock that the environment was made from. In a renamed or copied project, that is the project's own."""
    origin, named = read_origin(environment), generations.named
    former = former_place(generations, environment)
    if not origin:
        return named.with_name(LOCK) if named.name == PREFIX else None
    if not origin.lock_file:
        return None
    lock_file = Path(origin.lock_file)
    if former and former.name == named.name and lock_file.is_relative_to(former.parent):
        moved = named.parent / lock_file.relative_to(former.parent)
        return moved if moved.exists() or named.name == PREFIX else lock_file
    return lock_file
