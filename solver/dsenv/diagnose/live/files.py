"""Look for edits and leftovers in an environment's files that break builds."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from packaging.version import Version

from dsenv.diagnose.facts import NO_CUDA
from dsenv.diagnose.live.environment import LiveEnvironment, TorchBuild
from dsenv.diagnose.live.trial import Trial
from dsenv.install.records import matches_record
from dsenv.metadata.record import read_record
from dsenv.model.finding import Finding

_IDLE_SECONDS = 600  # no single file takes this long to compile
# Widely copied advice changes `ninja -v` to `ninja --version`, so that nothing is built at all.
_NINJA_EDIT = re.compile(r"^\s*command = \[['\"]ninja['\"], *['\"]--v(ersion)?['\"]\]", re.MULTILINE)


def check_ninja(trial: Trial) -> None:
    if trial.environment.which("ninja"):
        return
    beside_python = trial.environment.python.with_name("ninja")
    if beside_python.exists():
        trial.observe("ninja-missing", f"{beside_python} exists, but is not on PATH")
    else:
        trial.observe("ninja-missing", "no ninja on PATH")


def check_cpp_extension(trial: Trial) -> None:
    torch = trial.environment.folder("torch")
    if not torch or not (script := torch / "utils/cpp_extension.py").is_file():
        return
    if edit := _NINJA_EDIT.search(script.read_text()):
        trial.observe("build-skipped", f"{script}: {edit[0].strip()}")
    elif _differs_from_record(trial.environment, script):
        message = "torch's cpp_extension.py was edited."
        trial.evidence.observed.append(Finding("torch-edited", "warning", message, str(script), "Reinstall torch."))


def _differs_from_record(environment: LiveEnvironment, script: Path) -> bool:
    if "torch" not in environment.packages:
        return False
    record = read_record(environment.packages["torch"].read_text("RECORD") or "")
    recorded = record.get("torch/utils/cpp_extension.py")
    return bool(recorded and not matches_record(script, [recorded]))


def check_extensions_cache(trial: Trial, torch: TorchBuild) -> None:
    root = _extensions_root(trial.environment, torch)
    # From 2.14 torch holds a kernel lock on the file, and dsenv's environments take a leftover one over.
    has_kernel_locks = (trial.facts.version("torch") or Version("0")) >= Version("2.14")
    if not has_kernel_locks and "DSENV_PREFIX" not in trial.environment.environ:
        for lock_file in root.glob("*/lock"):
            _check_lock_file(trial, lock_file)
    own_torch = trial.environment.folder("torch")
    for build_file in root.glob("*/build.ninja"):
        used = re.search(r"(/\S+/torch)/include", build_file.read_text(errors="replace"))
        if used and own_torch and Path(used[1]).resolve() != own_torch.resolve():
            trial.observe("stale-extension-cache", f"{build_file.parent} was built against {used[1]}", "warning")


def _extensions_root(environment: LiveEnvironment, torch: TorchBuild) -> Path:
    """Return where torch builds extensions."""
    if folder := environment.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(folder)
    cache = environment.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    variant = "cpu" if torch.cuda == NO_CUDA else f"cu{torch.cuda}"
    return Path(cache, "torch_extensions", f"py{environment.version}_{variant}".replace(".", ""))


def _check_lock_file(trial: Trial, lock_file: Path) -> None:
    """Another node may still be building, so it is an error only once the folder has been idle for long."""
    idle = time.time() - max(path.stat().st_mtime for path in lock_file.parent.iterdir())
    if not _is_open_here(lock_file):
        evidence = f"{lock_file} is held by no process here, and nothing beside it changed for {idle / 60:.0f} minutes"
        trial.observe("stale-build-lock", evidence, "error" if idle > _IDLE_SECONDS else "warning")


def _is_open_here(path: Path) -> bool:
    for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            if os.readlink(descriptor) == str(path):
                return True
        except OSError:
            continue
    return False
