"""Pick a stack, and put into words why."""

from __future__ import annotations

from collections.abc import Iterator

from dsenv.model.machine import Capability, Gpu
from dsenv.model.request import PYPI
from dsenv.stack.checks import NAMES, compiled_as
from dsenv.stack.model import BUILT, DERIVED, SITE_TOOLKIT, Plan, Stack
from dsenv.stack.problem import Problem
from dsenv.stack.refusal import check_machines, reasons, refuse, smallest_clash
from dsenv.table.rows import Toolkit, Torch, listing
from dsenv.table.rules import Binding, fill


def choose(problem: Problem) -> Binding:
    check_machines(problem.table, problem.target)
    if answer := problem.best_answer():
        return answer
    raise refuse(problem)


def describe(problem: Problem, answer: Binding) -> Stack:
    torch: Torch = answer["torch"]
    toolkit: Toolkit | None = answer.get("cuda")
    caps = {str(cap.requirement): fill(cap.reason, answer) for cap in problem.table.caps if cap.when.applies(answer)}
    archs = {_arch(torch, toolkit, compiled_as(problem.table, gpu)) for gpu in problem.target.gpus if toolkit}
    return Stack(
        python=str(answer["python"]),
        torch=str(torch),
        torch_index=torch.index,
        cuda=str(toolkit) if toolkit else None,
        cuda_label=toolkit.label if toolkit else None,
        cuda_channel=_channel(problem, toolkit) if toolkit else None,
        gxx=str(answer["gxx"]),
        deepspeed=str(answer["deepspeed"]),
        constraints=tuple(sorted(caps)),
        evidence=BUILT if problem.was_built(answer) else DERIVED,
        min_driver=str(toolkit.floor.linux) if toolkit else None,
        torch_archs=tuple(map(str, torch.archs)),
        arch_list=tuple(map(str, sorted(archs))),
        ops={op.name: op.builder for op in problem.ops},
        reasons={part: _reason(problem, answer, part) for part in answer} | caps,
    )


def make_plan(problem: Problem, answer: Binding, warnings: tuple[str, ...] = ()) -> Plan:
    return Plan(
        target=problem.target,
        stack=describe(problem, answer),
        not_newer=tuple(dict.fromkeys(_not_newer(problem, answer))),
        warnings=(*warnings, *stack_warnings(problem, answer)),
    )


def _arch(torch: Torch, toolkit: Toolkit, gpu: Gpu) -> Capability:
    """The GPU's own capability, unless this torch would reject it in TORCH_CUDA_ARCH_LIST."""
    if gpu.capability in torch.jit_archs:
        return gpu.capability
    usable = (arch for arch in torch.archs if arch.runs_on(gpu.capability) and arch in toolkit.targets)
    return max(usable, default=gpu.capability)


def _channel(problem: Problem, toolkit: Toolkit) -> str:
    if toolkit.home:
        return SITE_TOOLKIT
    return "conda-forge" if toolkit.conda_forge and problem.request.cuda_channel != "nvidia" else toolkit.label


def _pins(problem: Problem, part: str) -> list[str]:
    pins = (check.fact.label for check in problem.checks if check.fact and not check.explain and part in check.parts)
    return list(dict.fromkeys(pins))


def _reason(problem: Problem, answer: Binding, part: str) -> str:
    torch, toolkit = answer["torch"], answer.get("cuda")
    gpus = listing(gpu.capability for gpu in problem.target.gpus)
    if part == "torch" and toolkit:
        reason = f"has machine code for {gpus}, and its CUDA runs on driver {torch.floor.linux} or newer"
    elif part == "torch":
        reason = "runs on the CPU"
    elif part == "deepspeed":
        reason = f"works with torch {torch.release}" + (f" and accepts nvcc {toolkit} beside it" if toolkit else "")
    elif part == "cuda":
        reason = f"compiles for {gpus}; {_why_this_toolkit(problem, answer)}"
    elif part == "gxx":
        reason = "new enough for torch's headers" + (f", and old enough for nvcc {toolkit}" if toolkit else "")
    else:
        reason = f"torch {torch.release} has a wheel for it"
    pins = _pins(problem, part)
    return f"fits {' and '.join(pins)}; {reason}" if pins else reason


def _why_this_toolkit(problem: Problem, answer: Binding) -> str:
    own = answer["torch"].cuda
    if answer["cuda"].home:
        return "the site's own toolkit"
    if answer["cuda"].version == own:
        return "the same CUDA as torch"
    twin = next((toolkit for toolkit in problem.pools["cuda"] if toolkit.version == own), None)
    rules = [check for check in problem.checks if twin and check.explain and not check.holds({**answer, "cuda": twin})]
    why = next((check.explain({**answer, "cuda": twin}) for check in rules if check.explain), "")
    return why or f"the same major version as torch's CUDA {own}"


def _not_newer(problem: Problem, answer: Binding) -> Iterator[str]:
    torch = answer["torch"]
    newer = [row for row in problem.pools["torch"] if row.release > torch.release]
    same_index = [row for row in newer if row.index == torch.index] or newer
    for release in sorted({row.release for row in same_index[-1:] + same_index[:1]}):
        yield from _why_not(
            problem.among(torch=[row for row in same_index if row.release == release]), "torch", release
        )
    elsewhere = problem.among(torch=[row for row in newer if row.index != PYPI]).any_answer()
    on_pypi = problem.among(torch=[row for row in newer if row.index == PYPI]).any_answer()
    if torch.index == PYPI and elsewhere and not (on_pypi and on_pypi["torch"].release >= elsewhere["torch"].release):
        yield f"The PyTorch index holds a newer fit, torch {elsewhere['torch']}: pass --torch-index pytorch"
    newest = problem.pools["deepspeed"][0]
    if newest is not answer["deepspeed"]:
        yield from _why_not(problem.among(torch=[torch], deepspeed=[newest]), "deepspeed", newest)


def _why_not(problem: Problem, part: str, version: object) -> Iterator[str]:
    if problem.any_answer():
        yield f'{NAMES[part]} {version} fits too, but that stack has no recorded build: ask for "{part}=={version}"'
        return
    clash = smallest_clash(problem)
    pins = [label for other in clash.pools for label in _pins(clash, other)]
    if sentences := reasons(clash):
        yield "; ".join(sentences) + (f" (with {' and '.join(dict.fromkeys(pins))})" if pins else "")
    else:
        yield f"Newer {NAMES[part]} releases are ruled out by {' and '.join(dict.fromkeys(pins))}"


def stack_warnings(problem: Problem, answer: Binding) -> Iterator[str]:
    for defect in problem.table.defects:
        if defect.when.applies(answer):
            yield f"{fill(defect.reason, answer)}."
    for gpu in problem.target.gpus:
        if (relative := compiled_as(problem.table, gpu)) != gpu:
            yield f"{gpu} is newer than the table. Ops are built for {relative.capability}, whose code it should run."
