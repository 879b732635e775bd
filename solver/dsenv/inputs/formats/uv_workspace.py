"""Find the members of the uv workspace that a project belongs to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.inputs.declarations import BAD_INPUT
from dsenv.inputs.root import PYPROJECT
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text


@dataclass(frozen=True)
class Workspace:
    members: dict[str, Path] = field(default_factory=dict)  # each one's folder, by its name
    sources: dict[str, Element] = field(default_factory=dict)  # those of its top, which hold for every member


def find_workspace(folder: Path, own: Element) -> Workspace:
    """`own` is the pyproject.toml in `folder`. As for uv, the nearest one above says if there is a workspace."""
    top, document = folder.resolve(), own
    if not own["tool"]["uv"]["workspace"]:
        above = [parent for parent in top.parents if (parent / PYPROJECT).is_file()]
        if not above or b"workspace" not in (above[0] / PYPROJECT).read_bytes():
            return Workspace()
        top, document = above[0], _read(above[0])
    uv = document["tool"]["uv"]
    folders = _matching(top, uv["workspace"]["members"]) - _matching(top, uv["workspace"]["exclude"]) | {top}
    if not uv["workspace"] or folder.resolve() not in folders:
        return Workspace()
    names = {member: _read(member)["project"]["name"].text("") for member in sorted(folders)}
    return Workspace(
        members={canonicalize_name(name): member for member, name in names.items() if name},
        sources={canonicalize_name(key.text()): _from(top, source) for key, source in uv["sources"].items()},
    )


def _matching(top: Path, patterns: Element) -> set[Path]:
    files = [file for pattern in patterns.texts() for file in top.glob(f"{pattern.strip('/')}/{PYPROJECT}")]
    return {file.parent.resolve() for file in files}


def _read(folder: Path) -> Element:
    name = str(folder / PYPROJECT)
    return Element(parse_toml(read_text(Path(name), "input file"), name, BAD_INPUT), name, BAD_INPUT)


def _from(top: Path, source: Element) -> Element:
    """Return one source, or a list of them, with each path starting at `top`."""
    if isinstance(source.value, list):
        return replace(source, value=[_from(top, entry).value for entry in source])
    values = {key.text(): value.value for key, value in source.items()}
    return replace(source, value=values | ({"path": str(top / source["path"].text())} if source["path"] else {}))
