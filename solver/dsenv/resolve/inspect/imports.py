"""The faults that a package's import statements tell of: modules that it does not declare, and names that are gone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from packaging.requirements import Requirement

from dsenv.fetch.index import IndexFile
from dsenv.model.project import Use
from dsenv.resolve.answer import Answer
from dsenv.resolve.facts import Clash, Fault, Strength, Undeclared, rule_name
from dsenv.resolve.inspect.older_releases import Bound, cases_of_bound
from dsenv.resolve.uv.names import ranges_with
from dsenv.table.conditions import is_within
from dsenv.util.threads import in_parallel

# Reading a wheel's code means downloading it. A larger one is read, in pieces, only if the user asked for it.
_SMALL_WHEEL = 2 << 20


def faults_in_imports(answer: Answer) -> Iterator[Fault]:
    indexes, rows, versions = answer.resolver.indexes, answer.problem.table.packages, answer.versions
    wheels = {name: package.file for name, package in answer.resolution.items() if package.file and package.has_wheel}
    facts = {name: indexes.read_wheel(wheel) for name, wheel in wheels.items()}
    modules = {module for of_wheel in facts.values() for module in of_wheel.modules}
    asked = answer.asked - set(indexes.stack_packages)
    readable = [name for name in sorted(wheels) if name in asked or facts[name].size <= _SMALL_WHEEL]
    lacking = {}
    for dotted, need in rows.names.items():
        if need.name in versions and not is_within(versions[need.name], need.specifier):
            lacking[dotted] = need
    all_used = in_parallel(lambda name: indexes.names_used_on_import(wheels[name], name), readable)
    for name, used in zip(readable, all_used, strict=True):
        for module in sorted({dotted.partition(".")[0] for dotted in used} - modules):
            yield from _undeclared(answer, name, module)
        for dotted, need in lacking.items():
            if _uses(used, dotted):
                yield _missing_name(answer, name, dotted, need)
    for provider in rows.fast_moving:
        if provider in wheels:
            yield from _read_from_wheels(answer, provider, dict(zip(readable, all_used, strict=True)))


def _read_from_wheels(answer: Answer, provider: str, used: Mapping[str, list[str]]) -> Iterator[Clash]:
    """Yield a fault for each package that takes from `provider` what it lacks, and what the table does not know."""
    indexes, rows, wheel = answer.resolver.indexes, answer.problem.table.packages, answer.resolution[provider].file
    assert wheel
    modules = indexes.read_wheel(wheel).modules
    uses = {
        name: [use for use in map(Use, names) if use.module in modules and not rows.need_of(use)]
        for name, names in used.items()
        if name != provider
    }
    verdicts = indexes.has_names(wheel, {use for some in uses.values() for use in some})
    absent = [use for use, verdict in verdicts.items() if verdict is False]
    ranges = ranges_with(indexes, answer.releases(provider), answer.versions[provider], absent) if absent else {}
    for name, some in uses.items():
        by_range = {str(ranges[use]): use for use in reversed(some) if use in ranges}
        for wanted, use in by_range.items():
            yield _missing_name(answer, name, use.dotted, Requirement(provider + wanted))


def _undeclared(answer: Answer, importer: str, module: str) -> Iterator[Undeclared]:
    owners = answer.problem.table.packages.owners.get(module, ())
    if owners and not any(owner.name in answer.resolution or owner.name in answer.from_conda for owner in owners):
        yield Undeclared(
            strength=Strength.PARTIAL,
            rule=rule_name("module", module),
            packages=(importer,),
            reason=f"{importer} imports {module}, and does not declare that",
            release=answer.resolution[importer].entry.version or answer.versions[importer],
            requirement=str(owners[0]),
        )


def _missing_name(answer: Answer, name: str, dotted: str, need: Requirement) -> Clash:
    bound = Bound(need.specifier, f"{{}} uses {dotted}, which only {need} has")

    def bound_of(wheel: IndexFile) -> Bound | None:
        return bound if _uses(answer.resolver.indexes.names_used_on_import(wheel, name), dotted) else None

    cases = cases_of_bound(answer, name, need.name, bound, bound_of)
    return Clash(
        strength=Strength.FATAL if name in answer.asked else Strength.PARTIAL,  # nothing may ever import another
        rule=rule_name("name", name, dotted),
        packages=(name, need.name),
        reason=cases[0].reason,
        cases=cases,
    )


def _uses(used: Iterable[str], dotted: str) -> bool:
    return any(name == dotted or name.startswith(f"{dotted}.") for name in used)
