"""The docs page that shows `outcomes.toml`."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tools.upkeep.page import markdown_table

_INTRODUCTION = """\
# Public projects

`make projects` writes this page. For each project it takes the names and versions that the project asks for, without
flash-attn and with nothing from git, and runs `dsenv solve` with no other option than the GPU, then `dsenv create`, and
`dsenv fix` if that fails. A script that shares no code with the proof then imports the packages and trains in the
environment, as a second opinion. The lists are in `tools/projects/projects.toml`, each with its repository and commit.

The machine had no GPU. So the ops were compiled for the GPU and loaded, and all training ran on the CPU. The projects'
own code was not run. A project of the CUDA 11 years has the GPU `none`, as this run had no nvcc 11.

These outcomes are no score on unseen projects. Where a project showed a fault in dsenv, dsenv was mended and that
project was run again. Expect a new project to need `fix` more often than the table suggests, above all an old one.
"""
_GROUPS = {
    True: "## Projects that were known when the rules were written",
    False: "## Projects that were picked afterwards",
}
_TITLES = ("project", "GPU", "torch", "DeepSpeed", "passes", "added by rules", "added by `fix`", "second opinion")


def outcomes_page(projects: dict[str, Any], outcomes: dict[str, Any]) -> str:
    parts = [_INTRODUCTION, _summary(outcomes)]
    for was_known, heading in _GROUPS.items():
        names = [name for name in outcomes if projects[name].get("known", False) == was_known]
        parts += [heading + "\n", markdown_table(_TITLES, [_row(projects[name], outcomes[name]) for name in names])]
    notes = [
        f"- {projects[name]['repository']}: {_note(outcome)}\n" for name, outcome in outcomes.items() if _note(outcome)
    ]
    return "\n".join([*parts, "## What failed at first, or was skipped\n", "".join(notes)])


def _summary(outcomes: dict[str, Any]) -> str:
    counts = Counter(outcome["result"] for outcome in outcomes.values())
    false = sum(outcome["second-opinion"].startswith("failed") for outcome in outcomes.values())
    return (
        f"Of {len(outcomes)} projects, {counts['at once']} pass at once, {counts['after fix']} after `fix`, and "
        f"{counts['failed'] + counts['not solved']} not at all. The second opinion disagrees on {false}. "
        f"The last run was on {max(outcome['date'] for outcome in outcomes.values())}.\n"
    )


def _row(project: dict[str, Any], outcome: dict[str, Any]) -> list[str]:
    passes = {"failed": "**no**", "not solved": "**not solved**"}.get(outcome["result"], outcome["result"])
    return [
        project["repository"],
        project["gpu"],
        outcome.get("torch", "").partition("+")[0],
        outcome.get("deepspeed", ""),
        passes,
        " ".join(f"`{text}`" for text in outcome.get("by-rules", ())),
        " ".join(f"`{text}`" for text in outcome.get("by-fix", ())),
        outcome["second-opinion"],
    ]


def _note(outcome: dict[str, Any]) -> str:
    notes = []
    if error := outcome.get("error"):
        notes.append("`" + error.replace("`", "'") + "`")
    if "fix-seconds" in outcome:
        notes.append(f"`fix` took {outcome['fix-seconds']} s.")
    if skipped := outcome.get("skipped"):
        notes.append(f"Not proven without a GPU: {', '.join(skipped)}.")
    return " ".join(notes)
