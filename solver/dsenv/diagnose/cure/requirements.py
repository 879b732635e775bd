"""What a new environment must ask for, so that it does not have the faults that were found."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from dsenv.diagnose.clashes import find_clashes
from dsenv.diagnose.evidence import PackageFinding
from dsenv.diagnose.facts import Facts
from dsenv.diagnose.logs.signatures import known_patterns
from dsenv.model.finding import Finding
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.requirements import parse_requirement


def requirements_against(facts: Facts, faults: Sequence[Finding]) -> list[str]:
    """Return requirements that rule the faults out, and pins on the other packages that have a part in them."""
    needs: dict[str, str] = {}
    for fault in faults:
        for need in _needs(facts, fault):
            needs.setdefault(parse_requirement(need).name, need)
    for fault in faults:
        if isinstance(fault, PackageFinding):
            for name in fault.packages:
                if name not in PACKAGE_PARTS:
                    version = facts.known[name].value if name in facts.known and fault.needs else ""
                    needs.setdefault(name, _pin(name, version))
    return list(needs.values())


def _pin(name: str, version: str) -> str:
    """People type only a series, and a version from git is on no index."""
    if not re.fullmatch(r"\d+(\.\d+)*", version, re.ASCII):
        return name
    return f"{name}=={version}.*" if version.count(".") == 1 else f"{name}=={version}"


def is_mended_by_solve(facts: Facts, fault: Finding) -> bool:
    """Return whether a `solve` command can be sure to rule the fault out."""
    described = known_patterns().codes.get(fault.code)
    if not facts.platform.startswith("linux") or fault.code == "cause-unknown":
        return False
    if fault.code.startswith("package-") and fault.code != "package-damaged":
        return isinstance(fault, PackageFinding) and bool(fault.needs or fault.is_avoided)
    return described is None or described.cure != "neither"


def _needs(facts: Facts, fault: Finding) -> Iterator[str]:
    described = known_patterns().codes.get(fault.code)
    if isinstance(fault, PackageFinding) and fault.needs:
        if not fault.is_avoided:
            yield fault.needs[0]
    elif described and described.needs:
        yield described.needs
    elif fault.code not in {clash.code for clash in find_clashes(facts)}:
        yield from _away_from_the_installed(facts, fault.code)


def _away_from_the_installed(facts: Facts, code: str) -> Iterator[str]:
    """A line shows the fault, and no rule explains it. So the table cannot tell which release mends it."""
    deepspeed, torch, python = map(facts.version, ("deepspeed", "torch", "python"))
    if code == "deepspeed-too-old-for-torch" and deepspeed:
        yield f"deepspeed>={deepspeed.major}.{deepspeed.minor + 1}"
    elif code == "deepspeed-too-new-for-torch" and deepspeed:
        yield f"deepspeed<{deepspeed.major}.{deepspeed.minor}"
    elif code == "python-too-new" and python:
        yield f"python<{python}"
    elif code == "python-too-old" and python:
        yield f"python>={python.major}.{max(python.minor + 1, 10)}"
    elif code == "torch-too-old-for-gpu" and torch and facts.gpus:
        yield f"torch>{torch}"
