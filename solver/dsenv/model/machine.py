"""A machine as the solver sees it, and its TOML form."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from dsenv.errors import InputError
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

FORMAT = 1
# conda's name for each platform, and the CPU name that wheel tags and compilers use.
PLATFORMS = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}
GPU_NAME = r"[\w .,:()/+-]{1,96}"
NODE_NAME = r"\w[\w.@:-]{0,252}"


class Capability(NamedTuple):
    """A GPU's compute capability."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: str) -> Capability:
        """Accepts 8.9, 89, sm_89 and compute_90a."""
        found = re.fullmatch(r"(?:sm|compute|cc)?[_ -]?([1-9]\d?)\.?(\d)[af]?", text.strip().lower())
        if not found:
            raise ValueError(f"{text!r} is not a compute capability such as 8.9")
        return cls(int(found[1]), int(found[2]))

    def runs_on(self, gpu: Capability) -> bool:
        """Machine code for X.y runs on X.z when z >= y, and never across majors."""
        return self.major == gpu.major and self.minor <= gpu.minor


@dataclass(frozen=True)
class Driver:
    """A driver version as NVIDIA writes it. A bare branch ("535") stands for its latest release."""

    text: str
    wsl: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d{3,4}(\.\d{1,4}){0,2}", self.text, re.ASCII):
            raise ValueError(f"{self.text!r} is not a driver version such as 535 or 580.95.05")

    @property
    def branch(self) -> int:
        return int(self.text.partition(".")[0])

    @property
    def version(self) -> Version:
        return Version(self.text if "." in self.text else f"{self.text}.9999")

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Capability
    count: int = 1
    mig: bool = False

    def __str__(self) -> str:
        return self.name if str(self.capability) in self.name else f"{self.name} ({self.capability})"


@dataclass(frozen=True)
class Machine:
    platform: str
    glibc: Version
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    nodes: tuple[str, ...] = field(default=(), compare=False)  # in a cluster. A lock does not hold them.

    @property
    def label(self) -> str:
        return f"{short_list(self.nodes)} ({self})" if self.nodes else str(self)

    def __str__(self) -> str:
        gpus = f"{', '.join(map(str, self.gpus))} on driver {self.driver}" if self.gpus else "no GPU"
        return f"{gpus}, {self.platform}, glibc {self.glibc}"


@dataclass(frozen=True)
class Target:
    """The machines that one lock must fit, and what was assumed about them."""

    machines: tuple[Machine, ...]
    assumptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        platforms = sorted({machine.platform for machine in self.machines})
        if len(platforms) != 1:
            nodes = {machine.platform: f" ({machine.nodes[0]})" for machine in self.machines if machine.nodes}
            listed = " and ".join(platform + nodes.get(platform, "") for platform in platforms)
            raise InputError(
                "mixed-platforms",
                f"One lock serves one platform, and these machines have {listed or 'none'}.",
                "Solve once for each platform.",
            )

    @property
    def platform(self) -> str:
        return self.machines[0].platform

    @property
    def glibc(self) -> Version:
        return min(machine.glibc for machine in self.machines)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """One GPU of each capability, oldest first."""
        distinct = {gpu.capability: gpu for machine in reversed(self.machines) for gpu in machine.gpus}
        return tuple(distinct[capability] for capability in sorted(distinct))


def short_list(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"


def parse_glibc(text: str) -> Version:
    if not re.fullmatch(r"2\.\d{1,3}", text, re.ASCII):
        raise ValueError(f"{text!r} is not a glibc version such as 2.28")
    return Version(text)


def machine_to_data(machine: Machine) -> dict[str, Any]:
    data: dict[str, Any] = {"platform": machine.platform, "glibc": str(machine.glibc)}
    if machine.driver:
        data["driver"] = machine.driver.text
        if machine.driver.wsl:
            data["wsl"] = True
    data["gpus"] = [
        {"name": gpu.name, "capability": str(gpu.capability)}
        | ({"count": gpu.count} if gpu.count != 1 else {})
        | ({"mig": True} if gpu.mig else {})
        for gpu in machine.gpus
    ]
    return data


def machine_from_node(node: Element, *other_keys: str) -> Machine:
    node.only("platform", "glibc", "driver", "wsl", "gpus", *other_keys)
    gpus = tuple(
        Gpu(
            gpu.only("name", "capability", "count", "mig")["name"].matching(GPU_NAME, "a GPU name"),
            gpu["capability"].parse(Capability.parse),
            gpu["count"].integer() if gpu["count"] else 1,
            gpu["mig"].flag(),
        )
        for gpu in node["gpus"]
    )
    driver = node["driver"].parse(lambda text: Driver(text, node["wsl"].flag())) if gpus or node["driver"] else None
    return Machine(node["platform"].choice(PLATFORMS), node["glibc"].parse(parse_glibc), driver, gpus)


def profile_data(machines: Sequence[Machine]) -> dict[str, Any]:
    """One machine stands at the top. A cluster's are a list, each with the names of its nodes."""
    if len(machines) == 1 and not machines[0].nodes:
        return {"format": FORMAT} | machine_to_data(machines[0])
    return {"format": FORMAT, "machines": [{"nodes": list(one.nodes)} | machine_to_data(one) for one in machines]}


def dump_profile(machines: Sequence[Machine]) -> str:
    import tomli_w

    return tomli_w.dumps(profile_data(machines))


def parse_profile(text: str, origin: str) -> list[Machine]:
    node = Element(parse_toml(text, origin, "bad-machine"), origin, "bad-machine")
    if not node.value:
        node.fail("is empty", "A failed `dsenv detect > FILE` leaves an empty file. Run it again on the GPU node.")
    node.check_format(FORMAT)
    if not node["machines"].value:
        return [machine_from_node(node, "format")]
    return [
        replace(
            machine_from_node(entry, "nodes"),
            nodes=tuple(name.matching(NODE_NAME, "a node's name") for name in entry["nodes"]),
        )
        for entry in node.only("format", "machines")["machines"]
    ]


def read_profile(path: str | Path) -> list[Machine]:
    """Read what `dsenv detect` printed."""
    return parse_profile(read_text(Path(path), "machine profile"), str(path))
