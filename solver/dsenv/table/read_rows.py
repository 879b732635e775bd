"""Read the table's sections of releases, GPUs, drivers and ops."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import GPU_NAME, PLATFORMS, Capability, Driver, parse_glibc
from dsenv.model.request import PYPI, PYTORCH
from dsenv.table.model import Table
from dsenv.table.rows import DeepSpeed, DriverFloor, Generation, Op, Toolkit, Torch, cuda_of_variant
from dsenv.util.schema import Element

_LABEL = r"nvidia/label/cuda-\d+\.\d+\.\d+"

# The table repeats a few strings hundreds of times.
_version = cache(Version)
_capability = cache(Capability.parse)


@cache
def _requirement(text: str) -> str:
    Requirement(text)
    return text


def _day(element: Element) -> str:
    return element.matching(r"\d{4}-\d\d-\d\d", "a date such as 2026-01-31", default="0000-00-00")


def read_driver_floor(row: Element) -> DriverFloor:
    row.only("driver", "wsl", "source")
    linux = row["driver"].parse(Driver)
    return DriverFloor(linux, row["wsl"].maybe(Driver) or linux)


def read_generation(key: Element, row: Element) -> Generation:
    row.only("first-driver", "last-driver", "models", "source")
    models = {}
    for capability, names in row["models"].items():
        models[capability.parse(_capability)] = tuple(name.matching(GPU_NAME, "a GPU name") for name in names)
    last_driver = row["last-driver"].integer() if row["last-driver"] else None
    return Generation(key.text(), row["first-driver"].integer(), last_driver, models)


def read_torch(table: Table, platform: str, key: Element, row: Element) -> Torch:
    """Read one of PyPI's wheels. `table` gives the driver floors."""
    row.only("cuda", "python", "glibc", "archs", "jit-archs", "released")
    cuda = row["cuda"].maybe(_version)
    row["python"].require()
    if cuda:
        row["archs"].require()
    archs = row["archs"].words(_capability)
    return Torch(
        release=key.parse(_version),
        cuda=cuda,
        platform=platform,
        index=PYPI,
        pythons=row["python"].words(_version),
        glibc=row["glibc"].parse(parse_glibc),
        archs=archs,
        jit_archs=row["jit-archs"].words(_capability) or archs,
        released=_day(row["released"]),
        floor=table.floor(cuda) if cuda else None,
    )


def read_index_torches(table: Table, row: Element, on_pypi: list[Torch]) -> list[Torch]:
    """Return a build on the PyTorch index for each PyPI release in the row's range. They have the same Pythons."""
    row.only("variant", "torch", "platform", "archs", "glibc", "brings", "source")
    cuda = row["variant"].parse(cuda_of_variant)
    platform = row["platform"].choice(PLATFORMS) if row["platform"] else "linux-64"
    releases = row["torch"].parse(SpecifierSet)
    archs = row["archs"].words(_capability)
    glibc = row["glibc"].maybe(parse_glibc)
    floor = table.floor(cuda) if cuda else None
    brings = row["brings"].words(str)
    return [
        replace(torch, cuda=cuda, index=PYTORCH, archs=archs, glibc=glibc or torch.glibc, floor=floor, brings=brings)
        for torch in on_pypi
        if torch.platform == platform and torch.release in releases
    ]


def read_deepspeed(key: Element, row: Element) -> DeepSpeed:
    row.only("requires", "mixes", "std", "released")
    row["requires"].require()
    mixes = None
    if row["mixes"]:
        mixes = tuple(group.words(_version) for group in row["mixes"])
    return DeepSpeed(
        version=key.parse(_version),
        requires=row["requires"].words(_requirement),
        mixes=mixes,
        std=row["std"].maybe(_version),
        released=_day(row["released"]),
    )


def read_toolkit(table: Table, name: str, written: Element, measured: Element) -> Toolkit:
    """Join a toolkit's hand-written row and the one that was read from conda-forge's nvcc, which outranks it."""
    written.only("label", "targets", "gxx", "source")
    measured.only("targets", "gxx")
    compiler = measured or written
    version = replace(compiler, value=name).parse(_version)
    compiler["targets"].require()
    return Toolkit(
        version=version,
        label=written["label"].matching(_LABEL, "an nvidia label", default=f"nvidia/label/cuda-{name}.0"),
        targets=compiler["targets"].words(_capability),
        gxx=compiler["gxx"].parse(_version),
        floor=table.floor(version),
        conda_forge=bool(measured),
    )


def read_op(key: Element, row: Element) -> Op:
    row.only("builder", "cuda", "deepspeed", "without-gpu", "gpu", "conda", "toolkit", "minutes")
    return Op(
        name=key.matching(r"\w+", "an op name"),
        builder=row["builder"].matching(r"\w+", "a class name"),
        cuda=row["cuda"].flag(),
        deepspeed=row["deepspeed"].maybe(SpecifierSet) or SpecifierSet(),
        without_gpu=row["without-gpu"].maybe(SpecifierSet) or SpecifierSet(),
        gpu=row["gpu"].maybe(SpecifierSet) or SpecifierSet(),
        conda=row["conda"].texts(),
        toolkit=row["toolkit"].texts(),
        minutes=row["minutes"].integer() if row["minutes"] else 1,
    )
