"""Solve, lock and prove a DeepSpeed environment for a GPU and driver.

The names in `__all__` are the public API, which docs/reference/api.md describes. Everything else may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsenv.api import (
        attach,
        check,
        create,
        detach,
        detect,
        doctor,
        export,
        fix,
        pack,
        plan,
        solve,
        survey,
        target,
        verify,
        verify_cluster,
    )
    from dsenv.cluster.model import Cluster
    from dsenv.errors import DsenvError, InputError, NoFitError, SurroundingsError
    from dsenv.fetch.site import Site
    from dsenv.lock.file import write_lock
    from dsenv.lock.format.read import read_lock
    from dsenv.lock.model import Lock
    from dsenv.model.machine import Machine, Target
    from dsenv.model.request import Request
    from dsenv.proof.report import Report
    from dsenv.repair.fix import Repair
    from dsenv.stack.model import Plan, Stack
    from dsenv.util.progress import Progress

__all__ = [
    "Cluster",
    "DsenvError",
    "InputError",
    "Lock",
    "Machine",
    "NoFitError",
    "Plan",
    "Progress",
    "Repair",
    "Report",
    "Request",
    "Site",
    "Stack",
    "SurroundingsError",
    "Target",
    "attach",
    "check",
    "create",
    "detach",
    "detect",
    "doctor",
    "export",
    "fix",
    "pack",
    "plan",
    "read_lock",
    "solve",
    "survey",
    "target",
    "verify",
    "verify_cluster",
    "write_lock",
]

# Imported on first use, which keeps `dsenv run` and `dsenv --help` quick. The other names are in `api`.
_MODULE_OF = {
    "Cluster": "cluster.model",
    "DsenvError": "errors",
    "InputError": "errors",
    "NoFitError": "errors",
    "SurroundingsError": "errors",
    "Site": "fetch.site",
    "Lock": "lock.model",
    "read_lock": "lock.format.read",
    "write_lock": "lock.file",
    "Machine": "model.machine",
    "Target": "model.machine",
    "Request": "model.request",
    "Repair": "repair.fix",
    "Report": "proof.report",
    "Plan": "stack.model",
    "Stack": "stack.model",
    "Progress": "util.progress",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'dsenv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"dsenv.{_MODULE_OF.get(name, 'api')}"), name)
