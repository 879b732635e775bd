"""The working stack that is nearest to a broken one."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from packaging.version import Version

from dsenv.doctor.clashes import candidates, torch_cuda
from dsenv.doctor.facts import Facts
from dsenv.model.machine import Driver, Gpu, Machine, Target
from dsenv.model.request import PYPI, Request
from dsenv.stack.describe import describe
from dsenv.stack.model import Stack
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination


@dataclass(frozen=True)
class Remedy:
    target: Target | None  # None where the paste names no GPU
    request: Request
    stack: Stack
    changes: tuple[str, ...]  # from what is installed

    @property
    def command(self) -> str:
        words = ["--gpu", "auto"]
        if self.target:
            machine = self.target.machines[0]
            words = [word for gpu in machine.gpus for word in ("--gpu", str(gpu.capability))] or ["--gpu", "none"]
            words += ["--driver", str(machine.driver)] if machine.driver else []
            words += ["--glibc", str(machine.glibc)] if machine.glibc < Version("2.28") else []
        words += ["--python", self.request.python] if self.request.python else []
        words += ["--ops", ",".join(self.request.ops)] if self.request.ops else []
        return shlex.join(["dsenv", "solve", *words, *self.request.requirements, "-o", "env.lock"])


def _target(facts: Facts) -> Target:
    """With an A100 where no GPU is known, as nearly every stack runs on one."""
    table, known = facts.table, candidates(facts)
    gpus: tuple[Gpu, ...] = tuple(gpu for gpu, _ in facts.gpus.values()) or tuple(
        filter(None, [table.find_gpu("a100")])
    )
    generations = [table.generation(gpu.capability) for gpu in gpus]
    usable = [Driver(str(branch)) for branch in table.branches]
    usable = [driver for driver in usable if all(not kind or kind.runs_on(driver) for kind in generations)] or usable
    # A driver that is not stated is taken to run the installed torch, unless torch said how far it goes.
    reported = facts.known.get("driver_cuda")
    cuda = Version(str(int(reported.value) // 1000)) if reported else torch_cuda(facts)
    floor = table.floor(cuda).linux.branch if cuda else 0
    wanted = floor if reported and cuda and cuda.major < 12 else max(floor, table.assumed_branch)
    assumed = min(usable, key=lambda driver: abs(driver.branch - wanted))
    glibc = min(known.get("glibc", [Version("2.28")])[0], Version("2.28"))
    return Target((Machine("linux-64", glibc, known.get("driver", [assumed])[0], gpus),))


def nearest_stack(facts: Facts, codes: Collection[str], target: Target | None = None) -> Remedy | None:
    """Keep torch's release if any stack can, then DeepSpeed's, then torch's CUDA and Python."""
    table, machines = facts.table, target or _target(facts)
    ops = ("async_io",) if "libaio-missing" in codes else ()
    problem = Problem.of(table, machines, Request(ops=ops))
    defects = [defect for defect in table.defects if defect.code in codes]
    sound = [
        row
        for row in problem.options["deepspeed"]
        if not any(defect.when.applies({"deepspeed": row}) for defect in defects)
    ]
    problem = problem.among("deepspeed", sound)
    for part in ("torch", "deepspeed"):
        if version := facts.version(part):
            problem = _nearest(problem, part, version)
    for part, wanted, of in (("torch", torch_cuda(facts), "cuda"), ("python", facts.version("python"), "version")):
        same = problem.among(part, [row for row in problem.options[part] if wanted and getattr(row, of) == wanted])
        problem = same if same.any_answer() else problem
    if not (answer := problem.best_answer()):
        return None
    torch = answer["torch"]
    pins = {"torch": torch.release if torch.index == PYPI else torch, "deepspeed": answer["deepspeed"]}
    stated = {
        "torch": "torch" in facts.known or bool(torch_cuda(facts)),
        "deepspeed": "deepspeed" in facts.known,
    }
    request = Request(
        requirements=tuple(f"{part}=={version}" for part, version in pins.items() if stated[part]),
        python=str(answer["python"]) if answer["python"].version == facts.version("python") and stated["torch"] else "",
        ops=ops,
    )
    named = machines if target or facts.gpus else None
    return Remedy(named, request, describe(problem, answer), tuple(_changes(facts, problem, answer)))


def _nearest(problem: Problem, part: str, wanted: Version) -> Problem:
    rows = problem.options[part]
    versions = sorted({Version(row.version.public) for row in rows} | {wanted}, reverse=True)
    for version in sorted(versions, key=lambda version: abs(versions.index(version) - versions.index(wanted))):
        narrowed = problem.among(part, [row for row in rows if Version(row.version.public) == version])
        if narrowed.any_answer():
            return narrowed
    return problem


def _changes(facts: Facts, problem: Problem, answer: Combination) -> Iterator[str]:
    """What to change in place. An installed nvcc or g++ that fits the rest stays."""
    torch, cuda = answer["torch"], torch_cuda(facts)
    if facts.version("torch") not in (None, torch.release) or (
        facts.gpus and "torch_cuda" in facts.known and cuda != torch.cuda
    ):
        yield f"torch {torch}" if "torch" in facts.known else f"a torch built with CUDA {torch.cuda}"
    if facts.version("deepspeed") not in (None, answer["deepspeed"].version):
        yield f"DeepSpeed {answer['deepspeed']}"
    kept = problem.among("torch", [torch]).among("deepspeed", [answer["deepspeed"]])
    known = candidates(facts)
    for part, fact in (("cuda", "nvcc"), ("gxx", "gxx")):
        if part == "cuda" and part in answer and fact not in facts.known and facts.gpus and "torch" in facts.known:
            yield f"nvcc {answer[part]} ({answer[part].label})"
        elif part in answer and fact in facts.known:
            same = kept.among(part, known.get(part, []))
            if same.any_answer():
                kept = same
            elif instead := kept.any_answer():
                yield f"nvcc {instead[part]} ({instead[part].label})" if part == "cuda" else f"g++ {instead[part]}"
