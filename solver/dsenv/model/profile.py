"""Machines as stored data: the profile that `dsenv detect` prints, and the machines in a lock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dsenv.model.machine import GPU_NAME, NODE_NAME, PLATFORMS, Capability, Driver, Gpu, Machine, parse_glibc
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

FORMAT = 1


def machine_to_data(machine: Machine) -> dict[str, object]:
    """Return the machine's keys, without those that have their default value."""
    data: dict[str, object] = {"platform": machine.platform, "glibc": str(machine.glibc)}
    if machine.driver:
        data["driver"] = machine.driver.text
        if machine.driver.wsl:
            data["wsl"] = True
    data["gpus"] = [_gpu_to_data(gpu) for gpu in machine.gpus]
    return data


def _gpu_to_data(gpu: Gpu) -> dict[str, object]:
    data: dict[str, object] = {"name": gpu.name, "capability": str(gpu.capability)}
    if gpu.count != 1:
        data["count"] = gpu.count
    if gpu.mig:
        data["mig"] = True
    return data


def read_machine(element: Element, *other_keys: str) -> Machine:
    """Read what `machine_to_data` wrote. `other_keys` may stand beside the machine's own."""
    element.only("platform", "glibc", "driver", "wsl", "gpus", *other_keys)
    gpus = tuple(map(_read_gpu, element["gpus"]))
    driver = None
    if gpus or element["driver"]:
        driver = element["driver"].parse(partial(Driver, wsl=element["wsl"].flag()))
    return Machine(element["platform"].choice(PLATFORMS), element["glibc"].parse(parse_glibc), driver, gpus)


def _read_gpu(element: Element) -> Gpu:
    element.only("name", "capability", "count", "mig")
    return Gpu(
        name=element["name"].matching(GPU_NAME, "a GPU name"),
        capability=element["capability"].parse(Capability.parse),
        count=element["count"].integer() if element["count"] else 1,
        mig=element["mig"].flag(),
    )


def profile_data(machines: Sequence[Machine]) -> dict[str, object]:
    """Return a profile's keys. One machine stands at the top. A cluster's are a list, each with its nodes' names."""
    if len(machines) == 1 and not machines[0].nodes:
        return {"format": FORMAT, **machine_to_data(machines[0])}
    listed = [{"nodes": list(machine.nodes), **machine_to_data(machine)} for machine in machines]
    return {"format": FORMAT, "machines": listed}


def dump_profile(machines: Sequence[Machine]) -> str:
    import tomli_w

    return tomli_w.dumps(profile_data(machines))


def parse_profile(text: str, origin: str) -> list[Machine]:
    root = Element(parse_toml(text, origin, "bad-machine"), origin, "bad-machine")
    if not root.value:
        root.fail("is empty", "A failed `dsenv detect > FILE` leaves an empty file. Run it again on the GPU node.")
    root.check_format(FORMAT)
    if not root["machines"].value:
        return [read_machine(root, "format")]
    machines = []
    for entry in root.only("format", "machines")["machines"]:
        machine = read_machine(entry, "nodes")
        nodes = tuple(name.matching(NODE_NAME, "a node's name") for name in entry["nodes"])
        machines.append(replace(machine, nodes=nodes))
    return machines


def read_profile(path: str | Path) -> list[Machine]:
    """Read the machines from a file that `dsenv detect` printed."""
    return parse_profile(read_text(Path(path), "machine profile"), str(path))
