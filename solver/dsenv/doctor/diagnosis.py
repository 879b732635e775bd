"""One visit to the doctor."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from dsenv.doctor.evidence import Case
from dsenv.doctor.facts import Facts
from dsenv.doctor.remedy import Remedy, nearest_stack
from dsenv.errors import InputError
from dsenv.model.finding import Finding
from dsenv.model.machine import Target
from dsenv.table.model import Table
from dsenv.util.progress import Progress

if TYPE_CHECKING:
    from dsenv.doctor.live.environment import Installed

_SHOWN = {"torch": "torch", "torch_cuda": "torch's CUDA", "deepspeed": "DeepSpeed", "nvcc": "nvcc", "gxx": "g++"}
_SHOWN |= {"libstdc++": "libstdc++", "python": "Python", "driver": "driver"}


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]  # root cause first
    known: dict[str, str]
    remedy: Remedy | None
    environment: Installed | None

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        command = self.remedy.command if self.remedy else None
        return {"findings": [asdict(finding) for finding in self.findings], "known": self.known, "solve": command}


def diagnose(
    log: BinaryIO | str | Path | None,
    python: str | None,
    target: Target | None,
    build: bool,
    table: Table,
    progress: Progress,
) -> Diagnosis:
    case, env = Case(Facts(table)), None
    if isinstance(log, str | Path):
        try:
            stream = open(log, "rb")  # noqa: SIM115
        except (FileNotFoundError, IsADirectoryError) as error:
            raise InputError("file-not-found", f"Cannot read the log {log}: {error.strerror}.") from error
        with stream:
            case.read(stream, str(log))
    elif log:
        case.read(log, "Standard input")
    if python or build or not log:
        env, target = _examine(case, python, target, build, progress)
    elif target:
        case.facts.machines(target)
    findings = case.findings()
    failing = [finding for finding in findings if finding.severity != "note"]
    remedy = nearest_stack(case.facts, [finding.code for finding in failing], target) if failing or env else None
    if remedy and failing:
        first = failing[0]
        changes = [f"With the rest as it is, this fits: {' and '.join(remedy.changes)}."] if remedy.changes else []
        fix = "\n".join(filter(None, (first.fix, *changes, f"Or a whole environment that fits: {remedy.command}")))
        findings[findings.index(first)] = replace(first, fix=fix)
    facts = case.facts.known
    known = {title: facts[name].value for name, title in _SHOWN.items() if name in facts}
    if env:  # where each was found matters as much as its version
        known |= {
            _SHOWN[name]: facts[name].evidence.partition(" ")[2]
            for name in ("nvcc", "gxx", "libstdc++", "python")
            if name in facts
        }
    gpus = ", ".join(str(gpu) for gpu, _ in case.facts.gpus.values())
    return Diagnosis(tuple(findings), known | ({"GPU": gpus} if gpus else {}), remedy, env)


def _examine(
    case: Case, python: str | None, target: Target | None, build: bool, progress: Progress
) -> tuple[Installed, Target | None]:
    import shutil

    from dsenv.doctor.live.checks import Examination
    from dsenv.doctor.live.environment import Installed

    env = Installed.of(python or shutil.which("python") or "python3")
    target = target or _own_target(case, env)
    Examination(env, target, case, progress).run()
    if build and env.torch_build[0]:
        _smoke_build(case, env, progress)
    return env, target


def _own_target(case: Case, env: Installed) -> Target | None:
    """This machine if it has a GPU; else what the environment was locked for, if dsenv made it."""
    from dsenv.doctor.evidence import explained
    from dsenv.errors import DsenvError
    from dsenv.install.environment import Prefix
    from dsenv.lock.read import read_lock
    from dsenv.machine.detect import detect_machine

    try:
        if (machine := detect_machine(case.facts.table)).gpus:
            return Target((machine,))
    except DsenvError as error:
        if error.code == "driver-library-mismatch":
            case.observed.append(explained(error.code, "error", [error.message]))
    return read_lock(Prefix(env.prefix).lock).target if Prefix(env.prefix).is_installed else None


def _smoke_build(case: Case, env: Installed, progress: Progress) -> None:
    from dsenv.smoke.run import Smoke, keep_log
    from dsenv.smoke.runner import Here, scratch_folder
    from dsenv.stack.request_checks import ALWAYS_BUILT
    from dsenv.util.first_error import first_error

    targets = sorted(case.facts.gpus)
    ops = {
        name: op.builder
        for name, op in case.facts.table.ops.items()
        if name in ALWAYS_BUILT and (targets or not op.cuda)
    }
    with scratch_folder() as scratch:
        place = Here(scratch, {"PYTHONDONTWRITEBYTECODE": "1", "TRITON_CACHE_DIR": str(scratch)})
        smoke = Smoke(env.python, ops, place, progress)
        smoke.run(targets, extensions="extensions", use_gpu=True)
    log = f"Full log: {keep_log(smoke.output, 'doctor')}"
    if smoke.failed_output:
        case.read_text(smoke.failed_output, facts=False)
        case.unexplained.append(
            Finding("failed", "error", "The smoke build fails.", first_error(smoke.failed_output), log)
        )
    else:
        level, gaps = smoke.level(targets)
        case.observed.append(
            Finding(
                "smoke-passed",
                "note",
                f"The smoke build passed at the {level} level.",
                "\n".join(f"Not proven: {gap}" for gap in gaps),
                "",
            )
        )
