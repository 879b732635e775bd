"""In made-up worlds of packages and rules, each `added` and `held_back` line of a lock is lifted, and proves true.

DSENV_TEST_WORLDS says how many worlds are tried.
"""

import os
import random
import re

import pytest
from packaging.version import Version

import dsenv
from dsenv.lock.model import locked_versions
from tests.conftest import point_at
from tests.support.commands import write
from tests.support.registry import PYTHON
from tests.support.scenario import publish

NAMES = ("alpha", "beta", "gamma", "delta", "omega")
RELEASES = range(1, 6)
TORCHES = ("2.4", "2.6", "2.8")
TOO_NEW = "py3-none-manylinux_2_34_x86_64"


def some_range(chance):
    return f"{chance.choice(['<', '>='])}{chance.choice(RELEASES[1:])}"


def some_packages(chance):
    packages = {}
    for place, name in enumerate(NAMES):
        needed = [other for other in NAMES[place + 1 :] if chance.random() < 0.4]
        first_too_new = chance.choice([4, 5, 9, 9, 9, 9])
        for release in RELEASES:
            requires = [other + chance.choice(["", f">={chance.randint(1, release)}"]) for other in needed]
            if release > 3 and chance.random() < 0.15:
                requires.append(f"torch>={chance.choice(TORCHES)}")
            packages[f"{name} {release}.0 {TOO_NEW if release >= first_too_new else ''}"] = requires
    return packages


def some_rules(chance):
    rules = {}
    for number in range(chance.randint(2, 4)):
        name, other = chance.sample([*NAMES, "torch"], 2)
        when, needs = (
            f"{chance.choice(['<', '>='])}{chance.choice(TORCHES)}" if key == "torch" else some_range(chance)
            for key in (name, other)
        )
        severity = chance.choice(["", 'only-for = "resuming"'])
        rules[f"rule-{number}"] = f'when = {{ {name} = "{when}" }}\nneeds = {{ {other} = "{needs}" }}\n{severity}'
    return rules


class World:
    def __init__(self, chance):
        self.packages, self.rules = some_packages(chance), some_rules(chance)
        self.asked = chance.sample(NAMES, chance.randint(2, 4))
        sections = [
            f'[package-rule.{name}]\n{rule}\nreason = "{name}"\nsource = "a test"' for name, rule in self.rules.items()
        ]
        self.table = write("table.toml", "\n".join(["format = 1", *sections]))

    def solve(self, *more, glibc="2.28", accept=()):
        request = dsenv.Request(requirements=[*self.asked, *more], python=PYTHON, accept=accept)
        return dsenv.solve(dsenv.target("a100", driver="535", glibc=glibc), request, table=self.table)


def lift_limit(world, lock, added):
    """Take the first release beyond the limit, beside the packages that the line blames: the rule must then break."""
    versions = locked_versions(lock)
    name, bound = re.fullmatch(r"([\w-]+)<([\d.]+)", added.requirement).groups()
    assert Version(versions[name]) < Version(bound)
    led_to = re.match(r"\S+ \S+ needs ([\w-]+)", added.reason)
    blamed = [f"{other}=={versions[other]}" for other in added.because_of if not led_to or other != led_to[1]]
    lifted = world.solve(f"{name}=={bound}", *blamed, accept=list(world.rules))
    assert added.rule in dict(lifted.faults), added


@pytest.mark.parametrize("seed", range(int(os.environ.get("DSENV_TEST_WORLDS", "8"))))
def test_each_reason_is_true(seed, registries, serve, tmp_path, monkeypatch):
    chance = random.Random(seed)
    lifted = 0
    for number in range(20):  # until a lock has something to say
        world = World(chance)
        point_at(monkeypatch, serve(publish(tmp_path / str(number), registries[0], world.packages)).url)
        try:
            lock = world.solve()
        except dsenv.NoFitError:
            continue
        for added in lock.stack.added:
            if added.rule in world.rules:
                lift_limit(world, lock, added)
                lifted += 1
        for held in lock.held_back:
            assert Version(locked_versions(lock)[held.package]) < Version(held.version)
            assert locked_versions(world.solve(glibc=held.needs))[held.package] == held.version, held
            lifted += 1
        if lifted:
            break
    assert lifted
