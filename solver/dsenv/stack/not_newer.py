"""Why the stack has no newer torch or DeepSpeed."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.version import Version

from dsenv.model.hold import Cause, Hold
from dsenv.model.parts import PACKAGE_PARTS, PART_TITLES, Part
from dsenv.model.request import PYPI
from dsenv.stack.clash import broken_rule_sentences, smallest_clash
from dsenv.stack.problem import Problem
from dsenv.table.combination import Combination

_CAUSES: tuple[Cause, ...] = ("driver", "glibc", "gpu", "package")  # the kinds of given that count as one


def not_newer(problem: Problem, answer: Combination) -> Iterator[str]:
    """Yield a sentence for each newer release that is worth a word, whether or not it fits."""
    for part in PACKAGE_PARTS:
        for version, narrowed in _newer(problem, answer, part):
            if narrowed.any_answer():
                title = f"{PART_TITLES[part]} {version}"
                yield f'{title} fits too, but that stack has no recorded build: ask for "{part}=={version}"'
            else:
                yield _hold(narrowed, part).text
        if part == "torch":
            yield from _on_pytorch_index(problem, answer)


def why_no_newer(problem: Problem, answer: Combination, part: Part) -> list[Hold]:
    """Return the rules against a newer torch or DeepSpeed."""
    return [_hold(narrowed, part) for _, narrowed in _newer(problem, answer, part) if not narrowed.any_answer()]


def _newer(problem: Problem, answer: Combination, part: Part) -> Iterator[tuple[Version, Problem]]:
    """Yield torch's next release and its newest, or the newest DeepSpeed, each with the problem narrowed to it."""
    torch = answer["torch"]
    if part == "deepspeed":
        newest = problem.deepspeeds[0]
        if newest is not answer["deepspeed"]:
            yield newest.version, problem.among("torch", [torch]).among("deepspeed", [newest])
        return
    newer = [row for row in problem.torches if row.release > torch.release]
    comparable = [row for row in newer if row.index == torch.index] or newer
    for release in sorted({row.release for row in comparable[:1] + comparable[-1:]}):
        yield release, problem.among("torch", comparable).at_release("torch", release)


def _on_pytorch_index(problem: Problem, answer: Combination) -> Iterator[str]:
    if answer["torch"].index != PYPI:
        return
    newer = [row for row in problem.torches if row.release > answer["torch"].release]
    on_index = problem.among("torch", [row for row in newer if row.index != PYPI]).any_answer()
    on_pypi = problem.among("torch", [row for row in newer if row.index == PYPI]).any_answer()
    if on_index and (not on_pypi or on_pypi["torch"].release < on_index["torch"].release):
        yield f"The PyTorch index holds a newer fit, torch {on_index['torch']}: pass --torch-index pytorch"


def _hold(narrowed: Problem, part: Part) -> Hold:
    """Say why the release to which the problem was narrowed has no stack."""
    clash = smallest_clash(narrowed)
    pins = " and ".join(dict.fromkeys(label for other in clash.options for label in clash.pins_on(other)))
    sentences = "; ".join(broken_rule_sentences(clash))
    if not sentences:
        return Hold("pin", f"Newer {PART_TITLES[part]} releases are ruled out by {pins}")
    kinds = {given.kind for given in clash.givens}
    cause: Cause = next((fact for fact in _CAUSES if fact in kinds), "rule")
    return Hold(cause, f"{sentences} (with {pins})" if pins else sentences)
