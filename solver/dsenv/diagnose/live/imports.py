"""Import torch and DeepSpeed, each in a process of its own, so that a crash or a hang is a finding."""

from __future__ import annotations

from pathlib import Path

from dsenv.diagnose.live.environment import INSPECT_PYTHON, inspection_of
from dsenv.diagnose.live.trial import Trial
from dsenv.model.finding import Finding

IMPORT_SECONDS = 180


def check_imports(trial: Trial, library: Path | None) -> bool:
    """Return whether torch imports. `library` is by the environment's g++, and tests libstdc++ beside torch."""
    python = (trial.environment.python, "-B")
    libraries = [library] if library else []
    result = trial.attempt("Importing torch", *python, INSPECT_PYTHON, "torch", *libraries, timeout=IMPORT_SECONDS)
    for path in inspection_of(result).get("libraries", ()):
        _check_loaded_library(trial, Path(path))
    if "deepspeed" not in trial.environment.packages:
        message = f"{trial.environment.python} has no DeepSpeed."
        trial.evidence.observed.append(Finding("not-installed", "warning", message, "", ""))
    elif result.ok:
        trial.attempt("Importing DeepSpeed", *python, "-c", "import deepspeed", timeout=IMPORT_SECONDS)
    return result.ok


def _check_loaded_library(trial: Trial, loaded: Path) -> None:
    if "libstdc++" in loaded.name:
        found = f"is loaded from {loaded}"
        trial.facts.state("libstdc++", loaded.name, f"libstdc++ {found}", shown=found)
    pattern = f"nvidia/*/lib/{loaded.name.partition('.so')[0]}.so*"
    in_wheels = [copy for entry in trial.environment.path for copy in Path(entry).glob(pattern)]
    if in_wheels and loaded.resolve() not in [copy.resolve() for copy in in_wheels]:
        trial.observe("cuda-lib-shadowed", f"{loaded} is loaded in place of {in_wheels[0]}", "warning")
