"""Hold a lock's files to what the user says about integrity. `solve`, `check` and `create` all do that here."""

from __future__ import annotations

from collections.abc import Iterator

from dsenv.errors import NoFitError
from dsenv.lock.graph import with_needs
from dsenv.lock.model import DirectPackage, Lock, PypiFile
from dsenv.model.integrity import Integrity
from dsenv.util.text import bullet_list

INTEGRITY = "integrity"
_MOST_LISTED = 10


def require_integrity(lock: Lock, integrity: Integrity) -> None:
    """Refuse a lock with a file that the user does not allow."""
    problems = list(integrity_problems(lock, integrity))
    if problems:
        message = f"These files are not allowed. Nothing was changed:{bullet_list(problems[:_MOST_LISTED])}"
        raise NoFitError(INTEGRITY, message, "Name the place that has the right file, or change that setting or hash.")


def integrity_problems(lock: Lock, integrity: Integrity) -> Iterator[str]:
    """Yield a sentence for each such file. A local folder is the user's own code, and may always be built."""
    packages: list[PypiFile | DirectPackage] = [*lock.pypi_files, *lock.direct]
    asked = with_needs(lock, [package.name for package in lock.python_packages if package.links.asked])
    for package in packages:
        name = package.name
        if isinstance(package, DirectPackage) and package.path and not package.sha256:
            continue
        shown = f"{package.file if isinstance(package, PypiFile) else name} from {package.source}"
        if not package.is_wheel and (place := integrity.why_no_build(name)):
            yield f"{shown} would be built, and {place} allows only wheels"
        if package.is_wheel and isinstance(package, PypiFile) and (place := integrity.why_no_wheel(name)):
            yield f"{shown} is a wheel, and {place} allows none"
        if package not in lock.python_packages:  # as in pip, hashes do not bind the tools of a build
            continue
        if not integrity.allows_hash(name, package.sha256):
            yield f"{shown} has sha256 {package.sha256 or 'none'}, which is not among your hashes for {name}"
        elif integrity.require_hashes and name in asked and name not in integrity.hashes:
            yield f"you give no hash for {name}, and {integrity.require_hashes} requires one"
