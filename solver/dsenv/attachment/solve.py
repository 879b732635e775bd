"""Solve a toolkit and a g++ around the torch, the DeepSpeed and the Python that an environment has."""

from __future__ import annotations

from dsenv.context import Context
from dsenv.diagnose.clashes import find_clashes
from dsenv.diagnose.cure.remedy import around_installed, nearest_stack
from dsenv.diagnose.evidence import known_finding
from dsenv.diagnose.facts import NO_CUDA, Facts
from dsenv.diagnose.live.environment import LiveEnvironment
from dsenv.diagnose.live.examine import state_packages
from dsenv.errors import InputError, NoFitError
from dsenv.model.finding import Finding
from dsenv.model.machine import Target
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.stack.clash import broken_rule_sentences, smallest_clash
from dsenv.stack.problem import Problem
from dsenv.stack.refusal import check_machines
from dsenv.table.combination import Combination
from dsenv.util.text import bullet_list

_CANNOT_ATTACH = "cannot-attach"


def fit_toolchain(context: Context, environment: LiveEnvironment, target: Target) -> tuple[Problem, Combination]:
    """Return the problem and its answer. Refuse an environment that no toolchain would mend."""
    facts = Facts(context.table)
    state_packages(facts, environment)
    facts.state_machines(target)
    for name in PACKAGE_PARTS:
        if not facts.version(name):
            hint = f"Name the right Python with --python, or install {name} first."
            raise InputError("not-installed", f"{environment.python} has no {name}.", hint)
    if facts.platform == "rocm":
        raise NoFitError(_CANNOT_ATTACH, "This torch is built for ROCm, and dsenv supports only NVIDIA's GPUs.")
    check_machines(context.table, target)
    if clashes := [clash for clash in find_clashes(facts) if clash.is_certain]:
        raise _refusal(facts, target, [known_finding(clash.code, "error", [], clash.sentence) for clash in clashes])

    problem = around_installed(facts, target)  # a build that the table lacks is left to the proof
    if answer := problem.any_answer():
        return problem, answer
    sentences = broken_rule_sentences(smallest_clash(problem)) if problem.torches else []
    cuda = facts.known["torch_cuda"].value
    sentences = sentences or [
        f"the table knows no torch like this one, {'without CUDA' if cuda == NO_CUDA else f'for CUDA {cuda}'}"
    ]
    raise _refusal(facts, target, [Finding("no-stack", "error", f"{sentence}.", "", "") for sentence in sentences])


def _refusal(facts: Facts, target: Target, faults: list[Finding]) -> NoFitError:
    """Say what to change: the nearest torch and DeepSpeed that work, or what the fault's own fix says."""
    reasons = bullet_list(dict.fromkeys(fault.message.rstrip(".") for fault in faults))
    remedy = nearest_stack(facts, faults, target)
    changes = [change for change in remedy.changes if not change.startswith(("nvcc", "g++"))] if remedy else []
    hints = [f"Install {' and '.join(changes)}, and attach again."] if changes else [faults[0].fix]
    hints += [f"Or make a whole environment that fits: {remedy.command}"] if remedy else []
    message = f"No toolchain can make these packages work on this machine. Nothing was changed:{reasons}"
    return NoFitError(_CANNOT_ATTACH, message, "\n".join(filter(None, hints)))
