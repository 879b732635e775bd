"""What formats 1 and 2 of a lock spell in another way than today's.

Beyond that, format 1 only lacks the links, which `Lock.has_links` tells.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from dsenv.model.hold import HeldBack
from dsenv.model.machine import Target
from dsenv.stack.model import Added
from dsenv.util.schema import Element

_HELD_BACK = r"(\S+) needs (?:glibc (\S+)|a newer driver than \S+)"


def read_added_of_format_1(stack: Element, read_requirement: Callable[[Element], str]) -> Iterator[Added]:
    for entry in stack["constraints"]:
        yield Added(read_requirement(entry), stack["reasons"][entry.text()].text(""))


def read_held_back_of_format_2(package: str, sentence: Element) -> HeldBack:
    found = re.fullmatch(_HELD_BACK, sentence.text())
    if not found:
        sentence.fail("must say which glibc or driver a release needs")
    return HeldBack(package, found[1], "glibc", found[2]) if found[2] else HeldBack(package, found[1], "driver")


def held_back_of_format_2(held: HeldBack, target: Target) -> str:
    if held.by == "glibc":
        return f"{held.version} needs glibc {held.needs}"
    drivers = [machine.driver for machine in target.machines if machine.driver]
    oldest = min(drivers, key=lambda driver: driver.version, default="yours")
    return f"{held.version} needs a newer driver than {oldest}"
