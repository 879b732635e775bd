"""A bill of materials in CycloneDX's JSON, for scanners and audits. It is made from the lock alone, with no network."""

from __future__ import annotations

import json
import uuid
from importlib.metadata import version
from urllib.parse import quote, urlencode

from dsenv.exporters.exporter import Exporter
from dsenv.lock.format.write import dump_lock
from dsenv.lock.graph import links_from, packages_of
from dsenv.lock.model import CondaFile, DirectPackage, Lock, LockedFile, is_private
from dsenv.stack.model import part_versions

_ENVIRONMENT = "environment"


def cyclonedx(exporter: Exporter) -> str:
    lock = exporter.lock
    if not lock.has_links:
        exporter.warn("A lock of format 1 does not say what each package needs. `dsenv solve -o` adds that.")
    installed = list(packages_of(lock).values())
    tools = [file for file in lock.pypi_files if file not in lock.pypi]
    facts = [("platform", lock.target.platform), *part_versions(lock.stack).items(), ("evidence", lock.stack.evidence)]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, dump_lock(lock)).urn,  # the same lock gives the same bytes
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "dsenv", "version": version("dsenv")}]},
            "component": {
                "type": "application",
                "bom-ref": _ENVIRONMENT,
                "name": f"{exporter.lock_name} {lock.name}".strip(),
                "properties": [{"name": f"dsenv:{key}", "value": value} for key, value in facts if value],
            },
        },
        "components": [_component(package, "required") for package in installed]
        + [_component(tool, "excluded") for tool in tools],
        "dependencies": _dependencies(lock) if lock.has_links else [],
    }
    return json.dumps(document, indent=2) + "\n"


def _component(package: LockedFile, scope: str) -> dict[str, object]:
    """A build tool's scope is `excluded`, which is CycloneDX's word for what is not there at run time."""
    component: dict[str, object] = {"type": "library", "bom-ref": _purl(package), "name": package.name}
    if package.version:
        component["version"] = package.version
    component |= {"scope": scope, "purl": _purl(package)}
    if package.sha256:
        component["hashes"] = [{"alg": "SHA-256", "content": package.sha256}]
    return component | {"properties": [{"name": "dsenv:source", "value": package.source}]}


def _purl(package: LockedFile) -> str:
    """A package that is not PyPI's gets the type `generic`, so that no scanner takes it for a namesake there."""
    if isinstance(package, CondaFile):
        kind = "conda"
        ending = "conda" if package.file.endswith(".conda") else "tar.bz2"
        qualifiers = {"build": package.build, "channel": package.channel, "subdir": package.subdir, "type": ending}
    elif isinstance(package, DirectPackage):
        kind = "generic"
        qualifiers = {"download_url": package.url, "vcs_url": package.git and f"git+{package.git}@{package.commit}"}
    else:
        kind = "generic" if is_private(package.index) else "pypi"
        qualifiers = {"file_name": package.file, "source": "" if package.index == "pypi" else package.index}
    release = f"@{quote(package.version, safe='')}" if package.version else ""
    query = urlencode({key: value for key, value in qualifiers.items() if value}, safe=":/", quote_via=quote)
    return f"pkg:{kind}/{quote(package.name)}{release}{'?' if query else ''}{query}"


def _dependencies(lock: Lock) -> list[dict[str, object]]:
    """The environment depends on what was asked for, and on what no other package needs."""
    packages = packages_of(lock)
    needs = {
        key: {found for _, _, found in links_from(package, packages) if found} for key, package in packages.items()
    }
    needed = {found for keys in needs.values() for found in keys}
    top = [
        key
        for key, package in packages.items()
        if package.links.asked or key not in needed or key[1] in ("torch", "python")
    ]
    edges = {_ENVIRONMENT: top} | {_purl(packages[key]): sorted(keys) for key, keys in needs.items()}
    return [{"ref": ref, "dependsOn": [_purl(packages[key]) for key in keys]} for ref, keys in edges.items()]
