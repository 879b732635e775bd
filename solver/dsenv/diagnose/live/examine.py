"""Run every live check on an environment. A new check is a function in this folder, and a line in `_run_checks`."""

from __future__ import annotations

import shutil
from pathlib import Path

from dsenv.diagnose.evidence import Evidence, known_finding
from dsenv.diagnose.facts import NO_CUDA, Facts
from dsenv.diagnose.live import compilers, files, imports, machine
from dsenv.diagnose.live.environment import LiveEnvironment, TorchBuild
from dsenv.diagnose.live.packages import PackageChecks
from dsenv.diagnose.live.trial import Trial
from dsenv.diagnose.read_log import read_output
from dsenv.errors import DsenvError
from dsenv.install.environment import Environment
from dsenv.install.state import read_origin
from dsenv.lock.format.read import read_lock
from dsenv.lock.own_inputs import readable_configs
from dsenv.machine.detect import detect_machine
from dsenv.model.finding import Finding
from dsenv.model.machine import Target
from dsenv.proof.checks.probe import Task
from dsenv.proof.ops.build import OpsBuild
from dsenv.proof.prove import save_log
from dsenv.proof.runner import LocalRunner, scratch_folder
from dsenv.stack.request_checks import ALWAYS_BUILT
from dsenv.table.settings import DsConfig
from dsenv.util.first_error import first_error
from dsenv.util.progress import Progress

# These facts are about other things than the packages of the same names.
_NO_PACKAGES = ("python", "nvcc", "gxx", "driver", "glibc", "banner", "gpu", "capability", "colossalai")


def examine(
    evidence: Evidence, python: str | None, target: Target | None, progress: Progress, *, build: bool
) -> tuple[LiveEnvironment, Target | None]:
    """Add what the environment shows to the evidence. Return the environment, and the target that it was judged for."""
    environment = LiveEnvironment.of(python or shutil.which("python") or "python3")
    evidence.is_live = True
    target = target or _default_target(evidence, environment)
    state_packages(evidence.facts, environment)
    evidence.facts.ds_configs = _locked_configs(Environment(environment.prefix))
    if target:
        evidence.facts.state_machines(target)
    with scratch_folder() as scratch:
        trial = Trial(environment, evidence, scratch)
        has_gpu = machine.has_usable_gpu(trial)
        machine.check_node(trial)
        if environment.torch is None:
            message, fix = f"{environment.python} has no torch.", "Name the right Python with --python."
            evidence.observed.append(Finding("not-installed", "warning", message, "", fix))
            return environment, target
        _run_checks(trial, environment.torch, progress, has_gpu=has_gpu)
        if build:
            _build_ops(trial, progress, has_gpu=has_gpu)
    return environment, target


def _run_checks(trial: Trial, torch: TorchBuild, progress: Progress, *, has_gpu: bool) -> None:
    files.check_ninja(trial)
    files.check_cpp_extension(trial)
    files.check_extensions_cache(trial, torch)
    with progress.step("Trying the compilers"):
        library = compilers.check_gxx(trial)
        if torch.cuda != NO_CUDA:
            compilers.check_toolkit(trial)
    packages = PackageChecks(trial)
    packages.check_requirements()
    with progress.step("Reading the packages' libraries"):
        packages.check_libraries()
    with progress.step("Importing torch and DeepSpeed"):
        has_torch = imports.check_imports(trial, library)
    if has_torch:
        packages.check_imports(progress, has_gpu=has_gpu)


def _default_target(evidence: Evidence, environment: LiveEnvironment) -> Target | None:
    """Return this machine if it has a GPU, and else what the environment was locked for, if dsenv made it."""
    try:
        found = detect_machine(evidence.facts.table)
    except DsenvError as error:
        if error.code == "driver-library-mismatch":
            evidence.observed.append(known_finding(error.code, "error", [error.message]))
    else:
        if found.gpus:
            return Target((found,))
    ours = Environment(environment.prefix)
    return read_lock(ours.lock).target if ours.is_installed else None


def _locked_configs(ours: Environment) -> list[DsConfig]:
    origin = read_origin(ours) if ours.is_installed else None
    return readable_configs(read_lock(ours.lock), Path(origin.lock_file).parent) if origin and origin.lock_file else []


def state_packages(facts: Facts, environment: LiveEnvironment) -> None:
    found = f"{environment.version} at {environment.python}"
    facts.state("python", environment.version, f"Python {found}", shown=found)
    if torch := environment.torch:
        line = f"torch {torch.version} is built with CUDA {torch.cuda}"
        facts.state("torch_cuda", torch.cuda, line)
        facts.state("torch", torch.version, line)
    for name, package in environment.packages.items():
        if name not in _NO_PACKAGES and package.version:
            facts.state(name, package.version, f"{name} {package.version} is installed")
    if foreign := environment.folder("op_builder"):  # colossalai is the package that is known to install one
        facts.state("colossalai", "0", f"{foreign} is importable as op_builder")


def _build_ops(trial: Trial, progress: Progress, *, has_gpu: bool) -> None:
    targets = sorted(trial.facts.gpus)
    ops = [trial.facts.table.ops[name] for name in ALWAYS_BUILT]
    task = Task(ops={op.name: op.builder for op in ops if targets or not op.cuda}, extensions="extensions")
    runner = LocalRunner(trial.scratch, {"PYTHONDONTWRITEBYTECODE": "1", "TRITON_CACHE_DIR": str(trial.scratch)})
    build = OpsBuild(trial.environment.python, task, runner, progress)
    build.run(targets, use_gpu=has_gpu)
    log_file = save_log(build.output, "doctor")
    if build.failed_output:
        read_output(trial.evidence, build.failed_output, with_facts=False)
        cause = first_error(build.failed_output)
        trial.evidence.unexplained.append(
            Finding("failed", "error", "DeepSpeed's ops fail their build.", cause, f"Full log: {log_file}")
        )
        return
    gaps = "\n".join(f"Not proven: {gap}" for gap in build.not_proven())
    message = f"DeepSpeed's ops passed at the {build.level()} level."
    trial.evidence.observed.append(Finding("smoke-passed", "note", message, gaps, ""))
