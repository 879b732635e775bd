"""The table's rows about Python packages beyond the stack, from `packages.toml`."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import Version

from dsenv.util.schema import Element

SECTIONS = ("backend",)


@dataclass(frozen=True)
class Backend:
    """A build backend that asks for more tools than a package's pyproject.toml names."""

    name: str
    tools: tuple[str, ...]
    below: Version | None  # later releases need none of them


@dataclass(frozen=True)
class PackageRows:
    backends: tuple[Backend, ...] = ()


def read_package_rows(root: Element) -> PackageRows:
    return PackageRows(
        backends=tuple(_backend(key, row) for key, row in root["backend"].items()),
    )


def _backend(key: Element, row: Element) -> Backend:
    row.only("tools", "below")
    return Backend(key.text(), row["tools"].texts(), row["below"].maybe(Version))
