"""The commands `why`, `tree`, `list` and `outdated`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsenv.cli import options
from dsenv.cli.help import Command
from dsenv.cli.render.text import columns
from dsenv.cli.terminal import Terminal, print_json, printable, say, warn

if TYPE_CHECKING:
    from dsenv.context import Context
    from dsenv.fetch.site import Site
    from dsenv.lock.graph import Key
    from dsenv.lock.model import LockedFile, Locks
    from dsenv.lock.why import Explainer
    from dsenv.model.hold import Hold

_MOST_PATHS = 8


@dataclass(frozen=True)
class _Opened:
    context: Context
    path: Path
    locks: Locks
    explainer: Explainer

    def solve_command(self, *words: str) -> str:
        return shlex.join(["dsenv", "solve", "-o", str(self.path), *words])


def _open(lock: str, prefix: str, env: str | None, table: str | None, site: Site | None = None) -> _Opened:
    """Of several environments, take the one that `create` would, or else the first."""
    from dsenv.context import Context
    from dsenv.errors import DsenvError
    from dsenv.install.generations.folder import Generations
    from dsenv.install.pick import pick_environment
    from dsenv.lock.check.whole import why_stale
    from dsenv.lock.format.read import read_locks
    from dsenv.lock.why import Explainer
    from dsenv.table.load import load_table

    context, path = Context(load_table(table), Terminal(), site), options.lock_for(lock, prefix)
    locks = read_locks(path)
    try:
        chosen = pick_environment(context, locks, str(path), env, Generations.at(prefix), ignore_gpu=False)
    except DsenvError:
        if env:
            raise
        chosen = next(iter(locks.values()))
    others = tuple(other for other in locks.values() if other is not chosen)
    if others and not env:
        say(
            "note",
            f"This is the environment {chosen.name}. --env names another: {', '.join(other.name for other in others)}.",
        )
    opened = _Opened(context, path, locks, Explainer(chosen, path.resolve().parent, context.table, others))
    with suppress(DsenvError):  # the lock can answer, whatever is wrong with its inputs
        if why := why_stale(path, locks, context.table):
            warn(f"This answer is from {path}, which is behind its inputs: {why}. `dsenv sync` updates it.")
    if not chosen.has_links:
        warn(f"This lock does not say what its packages need. `{opened.solve_command()}` adds that.")
    return opened


def _lock_options(command: options.Command) -> options.Command:
    for decorate in (options.as_json, options.table, options.env, options.prefix, options.lock_option):
        command = decorate(command)
    return command


def _echo(lines: Iterator[str]) -> None:
    click.echo(printable("\n".join(lines)))


def _label(package: LockedFile) -> str:
    from dsenv.lock.graph import key_of

    return f"{package.name} {package.version}".strip() + (" (conda)" if key_of(package)[0] == "conda" else "")


def _data(explainer: Explainer, key: Key) -> dict[str, Any]:
    (kind, name), package = key, explainer.packages[key]
    return {
        "name": name,
        "version": package.version,
        "kind": kind,
        "source": package.source,
        "asked": explainer.asked.get(key, ()),
    }


@click.command(cls=Command)
@click.argument("name")
@_lock_options
def why(name: str, as_json: bool, **place: Any) -> None:
    """Tell why a package is there, and what keeps it from being newer.

    \b
    Examples:
      dsenv why numpy
      dsenv why torch --env desktop
    """
    opened = _open(**place)
    explainer = opened.explainer
    key = explainer.find(name)
    if not as_json:
        _echo(_why_lines(opened, key))
        return
    needed_by = [{"name": other[1], "requirement": need} for other, need in explainer.dependents[key].items()]
    paths = [[step[1] for step in path] for path in explainer.paths(key)]
    found = {"env": explainer.lock.name, "reason": explainer.own_reason(key), "needed_by": needed_by, "paths": paths}
    print_json(_data(explainer, key) | found | {"held_by": list(map(asdict, explainer.holds(key)))})


def _why_lines(opened: _Opened, key: Key) -> Iterator[str]:
    explainer = opened.explainer
    yield f"{_label(explainer.packages[key])}, from {explainer.packages[key].source}"
    yield "It is here because:"
    if reason := explainer.own_reason(key):
        yield f"  {reason}"
    paths = explainer.paths(key)
    for path in paths[:_MOST_PATHS]:
        yield f"  {' -> '.join(step[1] for step in path[:-1])} needs {explainer.needs(path[-2])[key]}"
    if len(paths) > _MOST_PATHS:
        yield f"  and {len(paths) - _MOST_PATHS} more, which `dsenv tree --invert {key[1]}` shows"
    if holds := explainer.holds(key):
        yield "Newer releases are limited:"
        yield from (f"  {hold.text}" for hold in holds)
    elif "==" in explainer.needs(key).get(("pypi", "torch"), ""):
        yield f"It is built for this torch. To move both: {opened.solve_command('-P', key[1], '-P', 'torch')}"
    else:
        yield f"Nothing in the lock holds it back. If there is a newer one: {opened.solve_command('-P', key[1])}"


@click.command(cls=Command)
@click.argument("names", nargs=-1)
@click.option("--invert", is_flag=True, help="Show what needs each package, and not what it needs.")
@click.option("-d", "--depth", type=click.IntRange(0), default=100, help="Show only so many levels.")
@_lock_options
def tree(names: tuple[str, ...], invert: bool, depth: int, as_json: bool, **place: Any) -> None:
    """Show what the packages need of each other.

    It starts from NAMES, or else from those that you asked for.

    \b
    Examples:
      dsenv tree --depth 1
      dsenv tree --invert numpy
    """
    explainer = _open(**place).explainer
    packages = explainer.packages
    edges = {key: explainer.dependents[key] if invert else explainer.needs(key) for key in packages}
    roots = list(map(explainer.find, names))
    if invert and not roots:
        roots = [key for key in sorted(packages) if key[0] == "pypi" and not explainer.needs(key)]
    if not names and not invert:
        for key in sorted(packages, key=lambda key: (key[0] != "pypi", key[1])):
            has_own_reason = key not in explainer.asked and (explainer.own_reason(key) or not explainer.lock.has_links)
            if packages[key].links.asked or (key[0] == "pypi" and has_own_reason):
                roots.append(key)
    shown: set[Key] = set()

    def node(key: Key, requirement: str, levels: int) -> dict[str, Any]:
        """A package's own branches are given where it first appears."""
        is_repeated = key in shown and bool(edges[key])
        found = _data(explainer, key) | {"requirement": requirement, "repeated": is_repeated, "children": []}
        if levels and not is_repeated:
            shown.add(key)
            found["children"] = [node(other, need, levels - 1) for other, need in sorted(edges[key].items())]
        return found

    nodes = [node(key, "", depth) for key in roots]
    if as_json:
        print_json({"env": explainer.lock.name, "roots": nodes})
    else:
        _echo(line for root in nodes for line in _tree_lines(root, "", ""))


def _tree_lines(node: dict[str, Any], branch: str, indent: str) -> Iterator[str]:
    has_range = any(sign in node["requirement"] for sign in "<>=! ")
    notes = ["(conda)"] if node["kind"] == "conda" else []
    notes += [f"[{node['requirement']}]"] if has_range else []
    notes += ["(see above)"] if node["repeated"] else []
    yield branch + " ".join(filter(None, (node["name"], node["version"], *notes)))
    for child in node["children"]:
        is_last = child is node["children"][-1]
        yield from _tree_lines(
            child, indent + ("`-- " if is_last else "|-- "), indent + ("    " if is_last else "|   ")
        )


@click.command("list", cls=Command)
@click.option("--asked", "only_asked", is_flag=True, help="Only the packages that you asked for.")
@_lock_options
def list_packages(only_asked: bool, as_json: bool, **place: Any) -> None:
    """List the lock's packages: PyPI's, and then conda's.

    \b
    Example:
      dsenv list --asked
    """
    explainer = _open(**place).explainer
    keys = sorted(explainer.asked if only_asked else explainer.packages, key=lambda key: (key[0] != "pypi", key[1]))
    packages = [_data(explainer, key) for key in keys]
    if as_json:
        print_json({"env": explainer.lock.name, "packages": packages})
        return
    rows = [(data["name"], data["version"], data["source"], ", ".join(data["asked"])) for data in packages]
    _echo(columns([("package", "version", "from", "asked for as"), *rows], indent=""))


@click.command(cls=Command)
@click.option(
    "--all", "everything", is_flag=True, help="Also show what you did not ask for and an upgrade cannot move."
)
@_lock_options
@options.site
def outdated(everything: bool, as_json: bool, **place: Any) -> None:
    """Show the newer releases, and what holds each package back.

    It also tells how far an upgrade would get, and changes nothing.

    \b
    Example:
      dsenv outdated
    """
    from dsenv.workspace.outdated import find_outdated

    opened = _open(**place)
    name = opened.explainer.lock.name
    found = find_outdated(opened.context, opened.locks, name, opened.explainer.base)
    if as_json:
        print_json({"env": name, "packages": list(map(asdict, found))})
        return
    shown = [row for row in found if everything or row.asked or row.allowed != row.version]
    rows = [(row.name, row.version, row.allowed or "dropped", row.newest, _shortened(row.held_by)) for row in shown]
    if rows:
        _echo(columns([("package", "locked", "upgrade", "newest", "held back because"), *rows], indent=""))
    if len(shown) < len(found):
        click.echo(f"Held back, and not asked for: {len(found) - len(shown)} more. --all shows them.")
    if any(row.allowed != row.version for row in found):
        say("hint", f"Upgrade them all: {opened.solve_command('-U')}")
    elif not found:
        click.echo("Every package is at its newest release.")


def _shortened(holds: Sequence[Hold]) -> str:
    return f"{holds[0].text} (and {len(holds) - 1} more)" if len(holds) > 1 else "".join(hold.text for hold in holds)
