"""One process of checks. It prints a line as each check starts, and another with its result."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import sys
import time
import traceback
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from . import network
from .entry import import_as
from .explain import explain
from .lookups import Lookups
from .training import Setup, Skipped, prepare_process

MARK = "dsenv-check: "


@dataclass(frozen=True)
class Check:
    """One of: `imports`, a `script`'s imports, a user's `command`, or a framework's function that trains."""

    name: str
    imports: list[str] = field(default_factory=list)  # each is MODULE or MODULE:ATTRIBUTE
    framework: str = ""
    function: str = ""
    configs: list[dict[str, Any]] = field(default_factory=list)  # without any, it trains without DeepSpeed
    script: dict[str, Any] = field(default_factory=dict)  # the arguments of `import_as`
    command: str = ""  # for a shell. It gets no job, and runs in `folder`.
    folder: str = ""
    is_editable: bool = False  # its `imports` lie in the project's folder, which gets no bytecode


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # "started", "passed", "skipped" or "failed"
    detail: str = ""
    seconds: float = 0
    gaps: list[str] = field(default_factory=list)  # what a check that passed had to leave out
    looked_for: list[str] = field(default_factory=list)  # by the process, up to the end of a check
    # The rest describes a failure.
    errors: list[str] = field(default_factory=list)  # the root cause first
    files: list[str] = field(default_factory=list)  # of the traceback, the innermost first
    modules: list[str] = field(default_factory=list)  # that the error is about
    missing: str = ""  # a module that could not be found
    needs_network: bool = False
    is_wrong_result: bool = False


def main(checks: list[dict[str, Any]], gpu: bool, seconds: int, variables: dict[str, str], hidden: list[str]) -> None:
    """Run the checks in order, and exit. One that takes over `seconds` ends the process, with its stack printed."""
    os.environ.update(variables)
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    sys.argv = ["train.py"]  # some packages parse it on import
    network.cut_off()
    lookups = Lookups()
    sys.meta_path.insert(0, lookups)
    output = os.dup(1)  # a package may close or replace stdout
    faulthandler.enable(output, all_threads=False)
    writes_no_bytecode = sys.dont_write_bytecode
    for check in (Check(**fields) for fields in checks):
        sys.dont_write_bytecode = writes_no_bytecode or check.is_editable
        _report(output, Result(check.name, "started"))
        faulthandler.dump_traceback_later(seconds, exit=True, file=output)
        result = _run(check, gpu)
        faulthandler.cancel_dump_traceback_later()
        _report(output, replace(result, looked_for=lookups.names()))
    _leave()


def _run(check: Check, gpu: bool) -> Result:
    start = time.time()
    network.attempts.clear()
    setup = Setup(check.configs, gpu)
    try:
        if check.script:
            import_as(**check.script)
        detail = _train(check, setup) if check.framework else _import_all(check.imports)
    except Skipped as reason:
        return Result(check.name, "skipped", str(reason))
    except BaseException as error:  # an import may call sys.exit
        traceback.print_exc()
        return Result(check.name, "failed", seconds=round(time.time() - start, 1), **explain(error))
    return Result(check.name, "passed", detail, round(time.time() - start, 1), setup.gaps)


def _import_all(targets: list[str]) -> str:
    for target in targets:
        name, _, attribute = target.partition(":")
        module = importlib.import_module(name)
        # dir() lists a lazy module's names without loading them. An old release may not have this one.
        if attribute in dir(module):
            getattr(module, attribute)
    return ""


def _train(check: Check, setup: Setup) -> str:
    prepare_process(setup)
    framework = importlib.import_module(f"{__package__}.frameworks.{check.framework}")
    return str(getattr(framework, check.function)(setup))


def _report(output: int, result: Result) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os.write(output, f"\n{MARK}{json.dumps(asdict(result))}\n".encode())


def _leave() -> None:
    """Exit at once. A thread or a process that some package started must not keep the job alive."""
    with contextlib.suppress(Exception):
        for child in importlib.import_module("psutil").Process().children(recursive=True):
            child.kill()
    os._exit(0)
