"""What `create` will compile, and what it takes prebuilt or from conda, as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from dsenv.cli.estimate import rough_time

if TYPE_CHECKING:
    from dsenv.stack.model import PlannedBuild, Stack
    from dsenv.table.model import Table


def build_lines(table: Table, builds: Sequence[PlannedBuild], native: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for build in builds:
        if build.prebuilt:
            yield f"Prebuilt: {build.prebuilt}, from its project's releases"
    for package, specs in native.items():
        yield f"From conda, for {package}: {', '.join(specs)}"
    for build in builds:
        if not build.prebuilt:
            archs = f" for {', '.join(build.archs)}" if build.archs else ""
            time = _time(build.minutes, table.gigabytes_to_compile(build.package))
            yield f"To compile: {f'{build.package} {build.version}'.strip()}{archs}, {time}"


def ops_line(table: Table, stack: Stack) -> str:
    minutes = sum(table.ops[op].minutes for op in stack.ops if op in table.ops) * max(1, len(stack.arch_list))
    return f"To compile: DeepSpeed's {', '.join(stack.ops)}, {rough_time(minutes)} on one core"


def _time(minutes: int, gigabytes: int) -> str:
    from dsenv.install.build.variables import compilers_at_once

    text = f"{rough_time(minutes)} on one core"
    jobs = compilers_at_once(gigabytes)
    if jobs == 1 or minutes < 10:
        return text
    return f"{text} ({rough_time(max(minutes / jobs, 5))} here, with {jobs} compilers at once)"
