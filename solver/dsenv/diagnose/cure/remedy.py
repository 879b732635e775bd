"""Find the working stack that is nearest to a broken one."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from packaging.version import Version

from dsenv.diagnose.clashes import find_clashes
from dsenv.diagnose.cure.requirements import requirements_against
from dsenv.diagnose.facts import Facts
from dsenv.diagnose.logs.signatures import known_patterns
from dsenv.diagnose.packages.advice import WRONG_RESULTS
from dsenv.diagnose.possibilities import (
    possibilities,
    possible_series,
    possible_toolkits,
    possible_torches,
    relevant_driver,
    torch_cuda,
)
from dsenv.model.finding import Finding
from dsenv.model.machine import Driver, Gpu, Machine, Target
from dsenv.model.parts import PACKAGE_PARTS, Part
from dsenv.model.request import PYPI, Request
from dsenv.model.requirements import parse_requirement
from dsenv.stack.check import StackCheck
from dsenv.stack.describe import describe, stack_versions
from dsenv.stack.model import Stack
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination
from dsenv.table.rows import Row
from dsenv.table.rules import NO_RELEASE, Rule

_USUAL_GLIBC = Version("2.28")
_INSTALLED: tuple[Part, ...] = ("torch", "deepspeed", "python")
_OF_THE_GPU = {"torch-too-old-for-gpu", "torch-too-new-for-gpu", "nvcc-too-new-for-gpu", "nvcc-too-old-for-gpu"}


@dataclass(frozen=True)
class Remedy:
    target: Target | None  # None where the log names no GPU
    request: Request
    stack: Stack
    changes: tuple[str, ...]  # what to install in place of what is there
    keeps_packages: bool  # the installed torch and DeepSpeed can stay

    @property
    def command(self) -> str:
        """The `dsenv solve` command that gives this stack."""
        words = ["dsenv", "solve", *_target_options(self.target)]
        if self.request.python:
            words += ["--python", self.request.python]
        if self.request.ops:
            words += ["--ops", ",".join(self.request.ops)]
        return shlex.join([*words, *self.request.requirements, "-o", "env.lock"])


def _target_options(target: Target | None) -> list[str]:
    if target is None:
        return ["--gpu", "auto"]
    machine = target.machines[0]
    words = []
    for name in [gpu.name if gpu.name.isalnum() else str(gpu.capability) for gpu in machine.gpus] or ["none"]:
        words += ["--gpu", name]
    if machine.driver:
        words += ["--driver", str(machine.driver)]
    if machine.platform != "linux-64":
        words += ["--platform", machine.platform]
    if machine.glibc < _USUAL_GLIBC:
        words += ["--glibc", str(machine.glibc)]
    return words


def nearest_stack(facts: Facts, faults: Sequence[Finding], target: Target | None = None) -> Remedy | None:
    """Return a stack without the faults.

    It keeps torch's release if it can, then DeepSpeed's, CUDA and Python.
    """
    codes = {fault.code for fault in faults}
    machines = target or _target_from_facts(facts)
    ops = ("async_io",) if "libaio-missing" in codes else ()
    wanted = requirements_against(facts, faults)
    python = next((need.removeprefix("python") for need in wanted if _name(need) == "python"), "")
    others = tuple(need for need in wanted if _name(need) != "python")
    problem = Problem.of(facts.table, machines, Request(requirements=others, python=python, ops=ops))
    problem = _without_defects(problem, codes)
    problem = _keeping(facts, problem, [rule for rule in facts.package_rules if rule.severity == "fatal"], others)
    if any(fault.code == WRONG_RESULTS and fault.severity == "error" for fault in faults):
        problem = _keeping(facts, problem, [rule for rule in facts.package_rules if rule.wrong_results], others)
    # Where the GPU or the driver at fault is not known, only `--gpu auto` can tell which torch fits.
    is_blind = (codes & _OF_THE_GPU and not facts.gpus) or ("driver-too-old" in codes and not relevant_driver(facts))
    is_blind = is_blind and "driver_cuda" not in facts.known
    for part in () if is_blind else PACKAGE_PARTS:
        if installed := facts.version(part):
            problem = _at_nearest_release(problem, part, installed)
    if (cuda := torch_cuda(facts)) and not is_blind and "package-unfit-for-gpu" not in codes:
        problem = _preferring(problem, "torch", [row for row in problem.torches if row.cuda == cuda])
    problem = _preferring(problem, "python", [row for row in problem.pythons if row.version == facts.version("python")])
    answer = problem.best_answer()
    if answer is None:
        return None
    stack = describe(problem, answer)
    pinned = Request(ops=ops) if is_blind else _request_for(facts, answer, ops)
    covered = {*stack.constraints, *(need for need in others if _name(need) in map(_name, pinned.requirements))}
    requirements = (*pinned.requirements, *(need for need in others if need not in covered))
    of_packages = () if is_blind else tuple(_package_changes(facts, answer))
    if _keeps_unlisted_torch(facts, faults):
        as_installed = around_installed(facts, machines)
        if toolchain := as_installed.any_answer():
            problem, answer, of_packages = as_installed, toolchain, ()
    return Remedy(
        target=machines if target or facts.gpus else None,
        request=replace(pinned, requirements=requirements, python=pinned.python or python),
        stack=stack,
        changes=() if is_blind else (*of_packages, *_compiler_changes(facts, problem, answer)),
        keeps_packages=not of_packages,
    )


def around_installed(facts: Facts, target: Target) -> Problem:
    """Return the problem of a toolkit and a g++ for the torch, the DeepSpeed and the Python that are there.

    The rules among those three are left out: `find_clashes` judges them, as far as the table knows the builds.
    """
    problem, possible = Problem.of(facts.table, target, Request()), possibilities(facts)
    for part in _INSTALLED:
        if part in facts.known:
            problem = problem.among(part, cast(Sequence[Row], possible[part][:1]))
    return problem.with_checks(check for check in problem.checks if not check.parts <= set(_INSTALLED))


def is_of_toolchain(fault: Finding) -> bool:
    """Return whether another toolkit or g++ may be all that the fault needs."""
    described = known_patterns().codes.get(fault.code)
    return fault.code == "cause-not-shown" or bool(described and described.cure == "attach")


def _keeps_unlisted_torch(facts: Facts, faults: Sequence[Finding]) -> bool:
    """A build that the table lacks, as conda's and NVIDIA's often are, need not go for a fault of the toolchain."""
    torches = possible_torches(facts)
    if "torch" not in facts.known or not torches or torches[0] in facts.table.torches:
        return False
    packages = replace(facts, known={name: fact for name, fact in facts.known.items() if name not in ("nvcc", "gxx")})
    errors = [fault for fault in faults if fault.severity == "error"]
    return all(map(is_of_toolchain, errors)) and not any(clash.is_certain for clash in find_clashes(packages))


def _name(requirement: str) -> str:
    return parse_requirement(requirement).name


def _keeping(facts: Facts, problem: Problem, rules: Sequence[Rule], requirements: Sequence[str]) -> Problem:
    """Hold torch and DeepSpeed to the rules about each other and about the pinned packages, if that leaves a stack."""
    pins = [parse_requirement(text) for text in requirements]
    exact = {pin.name: version for pin in pins if (version := facts.version(pin.name)) and version in pin.specifier}

    def holds(stack: Combination) -> bool:
        return not any(rule.unmet(exact | stack_versions(stack), has_gpu=True) for rule in rules)

    narrowed = problem.adding(StackCheck("package rules", frozenset(PACKAGE_PARTS), holds))
    return narrowed if narrowed.any_answer() else problem


def _target_from_facts(facts: Facts) -> Target:
    """Where no GPU is known, an A100 stands in, as nearly every stack runs on one."""
    gpus = tuple(seen.gpu for seen in facts.gpus.values())
    if not gpus and (a100 := facts.table.find_gpu("a100")):
        gpus = (a100,)
    glibc = min(facts.version("glibc") or _USUAL_GLIBC, _USUAL_GLIBC)
    return Target((Machine(facts.linux_platform, glibc, relevant_driver(facts) or _assumed_driver(facts, gpus), gpus),))


def _assumed_driver(facts: Facts, gpus: Sequence[Gpu]) -> Driver:
    """Return a driver that runs the GPUs and the installed torch, or only the CUDA that torch said it runs."""
    table = facts.table
    drivers = [Driver(str(branch)) for branch in table.branches]
    usable = [driver for driver in drivers if all(table.driver_runs(driver, gpu) for gpu in gpus)] or drivers
    reported = facts.known.get("driver_cuda")  # such as 11040 for 11.4
    cuda = Version(str(int(reported.value) // 1000)) if reported else torch_cuda(facts)
    branch = table.floor(cuda).linux.branch if cuda else 0
    is_known_to_be_old = reported and cuda and cuda.major < 12
    if not is_known_to_be_old:
        branch = max(branch, table.assumed_branch)
    return min(usable, key=lambda driver: abs(driver.branch - branch))


def _without_defects(problem: Problem, codes: Collection[str]) -> Problem:
    defects = [cap for cap in problem.table.caps if cap.code in codes and NO_RELEASE in cap.needs.values()]
    sound = [row for row in problem.deepspeeds if not any(cap.when.applies({"deepspeed": row}) for cap in defects)]
    return problem.among("deepspeed", sound)


def _at_nearest_release(problem: Problem, part: Part, installed: Version) -> Problem:
    """Narrow `part` to the release nearest to `installed` that some stack has. Of two equally near, the newer wins."""
    newest_first = sorted({installed, *(row.release for row in problem.options[part])}, reverse=True)
    place = newest_first.index(installed)
    for release in sorted(newest_first, key=lambda release: abs(newest_first.index(release) - place)):
        if problem.at_release(part, release).any_answer():
            return problem.at_release(part, release)
    return problem


def _preferring(problem: Problem, part: Part, rows: Sequence[Row]) -> Problem:
    """Narrow `part` to `rows`, if that leaves an answer."""
    narrowed = problem.among(part, rows)
    return narrowed if narrowed.any_answer() else problem


def _request_for(facts: Facts, answer: Combination, ops: tuple[str, ...]) -> Request:
    """Pin only the parts of which something is known."""
    torch = answer["torch"]
    requirements = []
    python = ""
    if "torch" in facts.known or torch_cuda(facts):
        requirements.append(f"torch=={torch.release if torch.index == PYPI else torch.version}")
        if answer["python"].version == facts.version("python"):
            python = str(answer["python"])
    if "deepspeed" in facts.known:
        requirements.append(f"deepspeed=={answer['deepspeed']}")
    return Request(requirements=tuple(requirements), python=python, ops=ops)


def _package_changes(facts: Facts, answer: Combination) -> Iterator[str]:
    torch = answer["torch"]
    other_release = facts.version("torch") not in (None, torch.release)
    other_cuda = facts.gpus and "torch_cuda" in facts.known and torch_cuda(facts) != torch.cuda
    if other_release or other_cuda:
        yield f"torch {torch}" if "torch" in facts.known else f"a torch built with CUDA {torch.cuda}"
    if facts.version("deepspeed") not in (None, answer["deepspeed"].version):
        yield f"DeepSpeed {answer['deepspeed']}"


def _compiler_changes(facts: Facts, problem: Problem, answer: Combination) -> Iterator[str]:
    """An installed nvcc or g++ stays if it fits the rest."""
    problem = problem.among("torch", [answer["torch"]]).among("deepspeed", [answer["deepspeed"]])
    if "cuda" in answer and "nvcc" in facts.known:
        with_installed = problem.among("cuda", possible_toolkits(facts))
        if with_installed.any_answer():
            problem = with_installed
        elif instead := problem.any_answer():
            yield f"nvcc {instead['cuda']} ({instead['cuda'].label})"
    elif "cuda" in answer and facts.gpus and "torch" in facts.known:
        yield f"nvcc {answer['cuda']} ({answer['cuda'].label})"
    gxx_misfits = "gxx" in facts.known and not problem.among("gxx", possible_series(facts, "gxx")).any_answer()
    if gxx_misfits and (instead := problem.any_answer()):
        yield f"g++ {instead['gxx']}"
