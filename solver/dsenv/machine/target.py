"""Turn what the user said about their machines into a Target."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from packaging.version import Version

from dsenv.errors import DsenvError, InputError
from dsenv.machine.detect import NAME_A_TARGET, detect_machine, read_driver
from dsenv.machine.host import host_glibc, host_platform, is_wsl
from dsenv.model.machine import PLATFORMS, Capability, Driver, Gpu, Machine, Target, parse_glibc
from dsenv.model.profile import read_profile
from dsenv.table.model import Table

# What current torch wheels need. Assuming more would lock wheels that an older node cannot load.
ASSUMED_GLIBC = Version("2.28")
T = TypeVar("T")


def make_target(
    table: Table,
    gpus: Sequence[str] = (),
    driver: str | None = None,
    glibc: str | None = None,
    platform: str | None = None,
    machines: Sequence[Machine | str | Path] = (),
) -> Target:
    given_driver = _parsed("--driver", Driver, driver)
    given_glibc = _parsed("--glibc", parse_glibc, glibc)
    given_platform = _parsed("--platform", _platform, platform)
    names = list(dict.fromkeys(name.strip() for name in gpus)) or ([] if machines else ["auto"])
    special = {name.lower() for name in names} & {"auto", "none"}
    named = [parse_gpu(table, name) for name in names if name.lower() not in special]
    if "none" in special and len(names) > 1:
        raise InputError("bad-target", "--gpu none cannot be combined with another --gpu.")

    found = [one for given in machines for one in ([given] if isinstance(given, Machine) else read_profile(given))]
    if "auto" in special:
        found.append(_detected(table))
    found = [
        replace(
            machine,
            driver=given_driver if given_driver and machine.gpus else machine.driver,
            glibc=given_glibc or machine.glibc,
            platform=given_platform or machine.platform,
        )
        for machine in found
    ]
    assumptions: list[str] = []
    if named or "none" in special:
        on_arm = [gpu.name for gpu in named if gpu.name in table.arm_only and not given_platform]
        if on_arm:
            given_platform = "linux-aarch64"
            assumptions.append(f"{on_arm[0]} comes with an Arm CPU, so the platform is {given_platform}.")
        where = given_platform or (found[0].platform if found else host_platform()) or "linux-64"
        libc = given_glibc or min(ASSUMED_GLIBC, (where == host_platform() and host_glibc()) or ASSUMED_GLIBC)
        found += [
            Machine(where, libc, given_driver or _assume_driver(table, gpu, assumptions), (gpu,)) for gpu in named
        ]
        found += [] if named else [Machine(where, libc)]
    return Target(tuple(dict.fromkeys(found)), tuple(assumptions))


def _parsed(flag: str, parser: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parser(text.strip())
    except ValueError as error:
        raise InputError("bad-target", f"{flag}: {error}.") from error


def _platform(text: str) -> str:
    for name, cpu in PLATFORMS.items():
        if text.lower() in (name, cpu):
            return name
    raise ValueError(f"{text!r} is not one of {', '.join(PLATFORMS)}")


def parse_gpu(table: Table, text: str) -> Gpu:
    with contextlib.suppress(ValueError):
        capability = Capability.parse(text)
        if table.generation(capability) or not text.isdigit():  # "980" is a model, not 98.0
            return Gpu(f"GPU {capability}", capability)
    if known := table.find_gpu(text):
        return known
    names = {gpu.name.lower(): gpu.name for gpu in table.models()}
    close = [names[name] for name in difflib.get_close_matches(text.lower(), names, n=3)]
    guess = f"Did you mean {' or '.join(close)}? " if close else ""
    hint = f"{guess}A compute capability, such as --gpu 8.9, works for any GPU."
    raise InputError("unknown-gpu", f"The table has no GPU named {text!r}.", hint)


def _detected(table: Table) -> Machine:
    notes: list[str] = []
    machine = detect_machine(table, notes)
    if not machine.gpus:
        raise InputError("no-gpu", f"No NVIDIA GPU was found on this machine ({'; '.join(notes)}).", NAME_A_TARGET)
    return machine


def _assume_driver(table: Table, gpu: Gpu, assumptions: list[str]) -> Driver:
    generation = table.generation(gpu.capability)
    with contextlib.suppress(DsenvError):  # a broken driver here says nothing about the target
        reading = read_driver([])
        here = Driver(reading.driver, is_wsl()) if reading else None
        if here and (generation is None or generation.runs_on(here)):
            assumptions.append(
                f"Using this machine's driver, {here}, for {gpu}. Pass --driver if the target's differs."
            )
            return here
    # A GPU that the table lacks is taken to be like its relatives, and a new kind to need the newest driver.
    family = [known for known in table.generations if any(cc.major == gpu.capability.major for cc in known.models)]
    like = generation or next(reversed(family), None)
    fitting = [branch for branch in table.branches if like and like.runs_on(Driver(str(branch)))]
    branch = min(fitting, key=lambda branch: abs(branch - table.assumed_branch), default=table.branches[-1])
    assumptions.append(f"Assuming driver branch {branch} for {gpu}. Pass --driver if you know it.")
    return Driver(str(branch))
