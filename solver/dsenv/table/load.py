"""Parse `compat.toml`, a site's overlay and the recorded builds into a Table."""

from __future__ import annotations

import string
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.model.machine import GPU_NAME, PLATFORMS, Capability, Driver, parse_glibc
from dsenv.model.request import PYPI, PYTORCH
from dsenv.table import rows
from dsenv.table.model import Build, Table
from dsenv.table.rules import FACTS, KEYS, TESTS, WORDS, Cap, Condition, Defect, Rule
from dsenv.util.files import data_file
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

FORMAT = 1
LABEL = r"nvidia/label/cuda-\d+\.\d+\.\d+"
_SECTIONS = (
    "format", "prefer", "drivers", "cuda", "gpu", "toolkit", "retired-toolkit", "pytorch-index", "library", "op",
    "rule", "cap", "defect", "nvcc", "torch", "deepspeed",
)  # fmt: skip

# The table repeats a few strings hundreds of times.
_version = cache(Version)
_capability = cache(Capability.parse)


@cache
def _requirement(text: str) -> str:
    Requirement(text)
    return text


def read_data(path: Path) -> dict[str, Any]:
    data = parse_toml(read_text(path, "table"), str(path), "bad-table")
    Element(data, str(path), "bad-table").check_format(FORMAT)
    return data


def merged(base: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    """`overlay` laid over `base`, key by key at every depth."""
    result = dict(base)
    for key, value in overlay.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


@cache
def shipped_data() -> dict[str, Any]:
    return read_data(data_file("compat.toml"))


@cache
def shipped_table() -> Table:
    return parse_table(shipped_data(), "compat.toml")


def load_table(overlay: str | Path | None = None) -> Table:
    """The table that ships with dsenv, with a site's own rows laid over it if `overlay` names a file."""
    if overlay is None:
        return shipped_table()
    return parse_table(merged(shipped_data(), read_data(Path(overlay))), str(overlay))


def parse_table(data: dict[str, Any], origin: str) -> Table:
    root = Element(data, origin, "bad-table").only(*_SECTIONS)
    prefer = root["prefer"].only("python", "gxx", "torch-family")
    drivers = root["drivers"].only("branches", "assumed", "arm-only")
    table = Table(
        torches=(),
        toolkits=(),
        deepspeeds=tuple(deepspeed_row(key, row) for key, row in root["deepspeed"].items()),
        gxxs=tuple(map(rows.Release, prefer["gxx"].words(_version))),
        pythons=tuple(map(rows.Release, prefer["python"].words(_version))),
        floors={key.parse(int): _floor(row) for key, row in root["cuda"].items()},
        branches=tuple(sorted(drivers["branches"].words(int))),
        assumed_branch=drivers["assumed"].integer(),
        arm_only=drivers["arm-only"].texts(),
        generations=tuple(_generation(key, row) for key, row in root["gpu"].items()),
        rules=tuple(_rule(key, row) for key, row in root["rule"].items()),
        caps=tuple(_cap(key, row) for key, row in root["cap"].items()),
        defects=tuple(_defect(key, row) for key, row in root["defect"].items()),
        ops={key.text(): _op(key, row) for key, row in root["op"].items()},
        libraries=tuple(rows.Library(key.text(), row.text()) for key, row in root["library"].items()),
        torch_family=prefer["torch-family"].words(str),
        builds=_builds(),
    )
    on_pypi = [
        torch_row(table, platform.choice(PLATFORMS), key, row)
        for platform, releases in root["torch"].items()
        for key, row in releases.items()
    ]
    on_index = [torch for _, row in root["pytorch-index"].items() for torch in _index_torches(table, row, on_pypi)]
    names = dict.fromkeys(key.text() for section in ("toolkit", "nvcc") for key, _ in root[section].items())
    toolkits = tuple(_toolkit(table, name, root["toolkit"][name], root["nvcc"][name]) for name in names)
    retired = tuple(
        _toolkit(table, key.text(), row, root["nvcc"][key.text()]) for key, row in root["retired-toolkit"].items()
    )
    return replace(table, torches=(*on_pypi, *on_index), toolkits=toolkits, retired_toolkits=retired)


def _date(node: Element) -> str:
    return node.matching(r"\d{4}-\d\d-\d\d", "a date such as 2026-01-31") if node else "0000-00-00"


def _floor(row: Element) -> rows.DriverFloor:
    row.only("driver", "wsl", "source")
    return rows.DriverFloor(row["driver"].parse(Driver), row["wsl"].maybe(Driver) or row["driver"].parse(Driver))


def _generation(key: Element, row: Element) -> rows.Generation:
    row.only("first-driver", "last-driver", "models", "source")
    models = {
        capability.parse(_capability): tuple(name.matching(GPU_NAME, "a GPU name") for name in names)
        for capability, names in row["models"].items()
    }
    last = row["last-driver"].integer() if row["last-driver"] else None
    return rows.Generation(key.text(), row["first-driver"].integer(), last, models)


def torch_row(table: Table, platform: str, key: Element, row: Element) -> rows.Torch:
    row.only("cuda", "python", "glibc", "archs", "jit-archs", "released")
    cuda = row["cuda"].maybe(_version)
    row["python"].text()
    if cuda:
        row["archs"].text()
    archs = row["archs"].words(_capability)
    return rows.Torch(
        release=key.parse(_version),
        cuda=cuda,
        platform=platform,
        index=PYPI,
        pythons=row["python"].words(_version),
        glibc=row["glibc"].parse(parse_glibc),
        archs=archs,
        jit_archs=row["jit-archs"].words(_capability) or archs,
        released=_date(row["released"]),
        floor=table.floor(cuda) if cuda else None,
    )


def _index_torches(table: Table, row: Element, on_pypi: list[rows.Torch]) -> list[rows.Torch]:
    """One build for each PyPI release in the row's range: the index has the same releases and Pythons."""
    row.only("variant", "torch", "platform", "archs", "glibc", "source")
    cuda = row["variant"].parse(rows.cuda_of_variant)
    platform = row["platform"].choice(PLATFORMS) if row["platform"] else "linux-64"
    releases = row["torch"].parse(SpecifierSet)
    archs = row["archs"].words(_capability)
    glibc = row["glibc"].maybe(parse_glibc)
    floor = table.floor(cuda) if cuda else None
    return [
        replace(torch, cuda=cuda, index=PYTORCH, archs=archs, glibc=glibc or torch.glibc, floor=floor)
        for torch in on_pypi
        if torch.platform == platform and torch.release in releases
    ]


def deepspeed_row(key: Element, row: Element) -> rows.DeepSpeed:
    row.only("requires", "mixes", "std", "released")
    row["requires"].text()
    return rows.DeepSpeed(
        version=key.parse(_version),
        requires=row["requires"].words(_requirement),
        mixes=tuple(group.words(_version) for group in row["mixes"]) if row["mixes"] else None,
        std=row["std"].maybe(_version),
        released=_date(row["released"]),
    )


def _toolkit(table: Table, name: str, written: Element, read: Element) -> rows.Toolkit:
    """What was read from conda-forge's compiler outranks what is written down."""
    written.only("label", "targets", "gxx", "source")
    read.only("targets", "gxx")
    compiler = read or written
    version = replace(compiler, value=name).parse(_version)
    compiler["targets"].text()
    label = written["label"].matching(LABEL, "an nvidia label") if written["label"] else f"nvidia/label/cuda-{name}.0"
    targets = compiler["targets"].words(_capability)
    return rows.Toolkit(version, label, targets, compiler["gxx"].parse(_version), table.floor(version), bool(read))


def _op(key: Element, row: Element) -> rows.Op:
    row.only("builder", "cuda", "deepspeed", "without-gpu", "gpu", "conda", "toolkit")
    return rows.Op(
        key.matching(r"\w+", "an op name"),
        row["builder"].matching(r"\w+", "a class name"),
        row["cuda"].flag(),
        row["deepspeed"].maybe(SpecifierSet) or SpecifierSet(),
        row["without-gpu"].maybe(SpecifierSet) or SpecifierSet(),
        row["gpu"].maybe(SpecifierSet) or SpecifierSet(),
        row["conda"].texts(),
        row["toolkit"].texts(),
    )


def parse_condition(node: Element) -> Condition:
    for key, specifier in node.items():
        key.choice(KEYS)
        specifier.parse(SpecifierSet)
    return Condition(tuple((key.text(), specifier.text()) for key, specifier in node.items()))


def _check_reason(reason: Element, parties: frozenset[str]) -> None:
    known = parties | {word for party in parties for word in WORDS.get(party, ())}
    for _, blank, spec, conversion in reason.parse(lambda text: list(string.Formatter().parse(text))):
        if blank is not None and (blank not in known or spec or conversion):
            reason.fail(f"{{{blank}}} cannot be filled in here", f"Known: {', '.join(sorted(known))}.")


def _described(key: Element, row: Element) -> tuple[str, str, str, str]:
    return key.text(), row["code"].text(""), row["reason"].text(), row["source"].text()


def _rule(key: Element, row: Element) -> Rule:
    row.only("code", "reason", "source", "when", "needs", "test", "ops", "newer-gpu", "precaution")
    rule = Rule(
        *_described(key, row),
        when=parse_condition(row["when"]),
        needs=parse_condition(row["needs"]),
        test=row["test"].choice(TESTS) if row["test"] else "",
        ops=row["ops"].texts(),
        newer_gpu=row["newer-gpu"].flag(),
        precaution=row["precaution"].flag(),
    )
    if not rule.parties - set(FACTS) or len(rule.parties & set(FACTS)) > 1:
        row.fail("must concern a part of the stack, and at most one of gpu, driver and glibc")
    _check_reason(row["reason"], rule.parties)
    return rule


def _when_parts(row: Element) -> Condition:
    when = parse_condition(row["when"])
    if not when.parties or when.parties & set(FACTS):
        row["when"].fail("must name parts of the stack only")
    _check_reason(row["reason"], when.parties)
    return when


def _cap(key: Element, row: Element) -> Cap:
    row.only("code", "reason", "source", "when", "requirement", "precaution")
    return Cap(*_described(key, row), _when_parts(row), row["requirement"].parse(Requirement), row["precaution"].flag())


def _defect(key: Element, row: Element) -> Defect:
    row.only("code", "reason", "source", "when", "package")
    return Defect(*_described(key, row), _when_parts(row), row["package"].text())


@cache
def _builds() -> tuple[Build, ...]:
    root = Element(read_data(data_file("builds.toml")), "builds.toml", "bad-table")
    return tuple(
        Build(*(row[key].text("") for key in ("platform", "torch", "deepspeed", "cuda", "gxx", "python")))
        for _, row in root["stack"].items()
        if row["passed"].flag()
    )
