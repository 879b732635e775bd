"""Turn what the user said about their machines into a Target."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packaging.version import Version

from dsenv.errors import DsenvError, InputError
from dsenv.machine.detect import NAME_A_TARGET, detect_machine, read_driver
from dsenv.machine.host import host_glibc, host_platform, is_wsl
from dsenv.model.machine import PLATFORMS, Capability, Driver, Gpu, Machine, Target, parse_glibc
from dsenv.model.profile import read_profile
from dsenv.table.gpu_names import models_named
from dsenv.table.model import Table
from dsenv.table.rows import Generation
from dsenv.util.log import log
from dsenv.util.text import comma_list

# What current torch wheels need. Assuming more would lock wheels that an older node cannot load.
_ASSUMED_GLIBC = Version("2.28")
_OTHER_SYSTEMS = {"macOS": "osx|mac|darwin", "Windows (WSL2 counts as Linux)": "win"}
T = TypeVar("T")


@dataclass(frozen=True)
class _Stated:
    """What --driver, --glibc and --platform say. Each outranks what was detected or would be assumed."""

    driver: Driver | None
    glibc: Version | None
    platform: str | None

    def applied_to(self, machine: Machine) -> Machine:
        driver = self.driver if self.driver and machine.gpus else machine.driver
        return replace(
            machine, driver=driver, glibc=self.glibc or machine.glibc, platform=self.platform or machine.platform
        )


def make_target(
    table: Table,
    gpus: Sequence[str] = (),
    driver: str | None = None,
    glibc: str | None = None,
    platform: str | None = None,
    machines: Sequence[Machine | str | Path] = (),
) -> Target:
    """Return the target that the options of the same names describe. With no GPU and no machine, it is this machine."""
    stated = _Stated(
        driver=_parse_option("--driver", Driver, driver),
        glibc=_parse_option("--glibc", parse_glibc, glibc),
        platform=_parse_option("--platform", _parse_platform, platform),
    )
    names = list(dict.fromkeys(name.strip() for name in gpus))
    if not names and not machines:
        names = ["auto"]
    lowered = [name.lower() for name in names]
    named_gpus = [parse_gpu(table, name) for name in names if name.lower() not in ("auto", "none")]
    if "none" in lowered and len(names) > 1:
        raise InputError("bad-target", "--gpu none cannot be combined with another --gpu.")

    known = _read_machines(machines)
    if "auto" in lowered:
        known.append(_this_machine(table))
    known = [stated.applied_to(machine) for machine in known]

    assumptions: list[str] = []
    assumed = set()
    if named_gpus or "none" in lowered:
        known += _assume_machines(table, named_gpus, stated, known, assumptions)
        assumed = {fact for fact in ("glibc", "driver") if getattr(stated, fact) is None}
    target = Target(tuple(dict.fromkeys(known)), tuple(assumptions), frozenset(assumed))
    for machine in target.machines:
        log.debug("decided: the target has %s", machine.label)
    return target


def parse_gpu(table: Table, text: str) -> Gpu:
    """Return the GPU that a model name or a compute capability stands for."""
    with contextlib.suppress(ValueError):
        capability = Capability.parse(text)
        if table.generation(capability) or not text.isdigit():  # "980" is a model, not 98.0
            return Gpu(f"GPU {capability}", capability)
    if known := table.find_gpu(text):
        return known
    if maker := table.other_maker(text):
        message = f"{text!r} is made by {maker}, and dsenv supports only NVIDIA's GPUs."
        raise InputError("unknown-gpu", message, "For an environment that runs on the CPU, say --gpu none.")
    if several := models_named(table.models(), text):
        message = f"{text!r} may mean GPUs of different generations: {comma_list(several)}."
        raise InputError("unknown-gpu", message, "Give the whole name, as nvidia-smi shows it.")
    names = {gpu.name.lower(): gpu.name for gpu in table.models()}
    close = [names[name] for name in difflib.get_close_matches(text.lower(), names, n=3)]
    hint = "A compute capability, such as --gpu 8.9, works for any GPU."
    if close:
        hint = f"Did you mean {' or '.join(close)}? {hint}"
    raise InputError("unknown-gpu", f"The table has no GPU named {text!r}.", hint)


def _parse_option(flag: str, parser: Callable[[str], T], text: str | None) -> T | None:
    if text is None:
        return None
    try:
        return parser(text.strip())
    except ValueError as error:
        raise InputError("bad-target", f"{flag}: {error}.") from error


def _parse_platform(text: str) -> str:
    for name, cpu in PLATFORMS.items():
        if text.lower() in (name, cpu):
            return name
    for system, pattern in _OTHER_SYSTEMS.items():
        if re.match(pattern, text.lower()):
            raise ValueError(f"{text!r} is {system}, which is not supported. Choose {' or '.join(PLATFORMS)}")
    raise ValueError(f"{text!r} is not one of {', '.join(PLATFORMS)}")


def _read_machines(machines_or_profiles: Sequence[Machine | str | Path]) -> list[Machine]:
    machines = []
    for entry in machines_or_profiles:
        if isinstance(entry, Machine):
            machines.append(entry)
        else:
            machines += read_profile(entry)
    return machines


def _this_machine(table: Table) -> Machine:
    notes: list[str] = []
    machine = detect_machine(table, notes)
    if not machine.gpus:
        raise InputError("no-gpu", f"No NVIDIA GPU was found on this machine ({'; '.join(notes)}).", NAME_A_TARGET)
    return machine


def _assume_machines(
    table: Table, gpus: list[Gpu], stated: _Stated, known: list[Machine], assumptions: list[str]
) -> list[Machine]:
    """Return a machine for each named GPU, or one without a GPU. What had to be assumed is added to `assumptions`."""
    platform = stated.platform or _assume_platform(table, gpus, known, assumptions)
    glibc = stated.glibc or _assume_glibc(platform)
    if not gpus:
        return [Machine(platform, glibc)]
    return [Machine(platform, glibc, stated.driver or _assume_driver(table, gpu, assumptions), (gpu,)) for gpu in gpus]


def _assume_platform(table: Table, gpus: list[Gpu], known: list[Machine], assumptions: list[str]) -> str:
    for gpu in gpus:
        if gpu.name in table.arm_only:
            assumptions.append(f"{gpu.name} comes with an Arm CPU, so the platform is linux-aarch64.")
            return "linux-aarch64"
    if known:
        return known[0].platform
    return host_platform() or "linux-64"


def _assume_glibc(platform: str) -> Version:
    """Return 2.28, or this machine's glibc if that is older and the environment could be created here."""
    here = host_glibc()
    if here and platform == host_platform():
        return min(here, _ASSUMED_GLIBC)
    return _ASSUMED_GLIBC


def _assume_driver(table: Table, gpu: Gpu, assumptions: list[str]) -> Driver:
    """Return this machine's driver if it runs the GPU, and else the branch nearest to the table's assumed one."""
    generation = table.generation(gpu.capability)
    here = _driver_here()
    if here and (generation is None or generation.runs_on(here)):
        assumptions.append(f"Using this machine's driver, {here}, for {gpu}. Pass --driver if the target's differs.")
        return here
    branch = _usual_branch(table, generation or _newest_relatives(table, gpu))
    assumptions.append(f"Assuming driver branch {branch} for {gpu}. Pass --driver if you know it.")
    return Driver(str(branch))


def _driver_here() -> Driver | None:
    try:
        reading = read_driver([])
    except DsenvError:  # a broken driver here says nothing about the target
        return None
    return Driver(reading.driver, is_wsl()) if reading else None


def _newest_relatives(table: Table, gpu: Gpu) -> Generation | None:
    """Return the newest generation that shares the major capability of a GPU that the table lacks."""
    for generation in reversed(table.generations):
        if any(capability.major == gpu.capability.major for capability in generation.models):
            return generation
    return None


def _usual_branch(table: Table, generation: Generation | None) -> int:
    """A wholly new kind of GPU is taken to need the newest driver."""
    if generation is None:
        return table.branches[-1]
    fitting = [branch for branch in table.branches if generation.runs_on(Driver(str(branch)))]
    return min(fitting, key=lambda branch: abs(branch - table.assumed_branch), default=table.branches[-1])
