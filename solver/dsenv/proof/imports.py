"""The check that a package imports, as the proof and the doctor both make it."""

from __future__ import annotations

from dsenv.proof.checks.job import Check, Result
from dsenv.proof.installed import Installed
from dsenv.proof.jobs import Device
from dsenv.table.packages import PackageRows


def import_check(installed: Installed, name: str, rows: PackageRows) -> Check | None:
    """Return None for a package of data or programs, which has nothing to import."""
    targets = [target for module in installed.modules_of(name) for target in (module, *rows.lazy_parts.get(module, ()))]
    return Check(f"import {name}", imports=targets) if targets else None


def excuse(check: Check, result: Result, device: Device, rows: PackageRows, *, is_for_gpu: bool) -> str:
    """Return why a failure here says nothing of the machines that the environment is for, or "" if it does."""
    errors = " ".join(result.errors)
    if is_for_gpu and not device.is_gpu and rows.needs_gpu.search(errors):
        return "it needs a GPU"
    if device.hides_triton and "triton" in errors:
        return "it needs triton, which needs a GPU"
    if result.needs_network and (check.imports or check.script):
        return "it needs the network"
    return ""
