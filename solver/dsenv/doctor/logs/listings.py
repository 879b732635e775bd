"""Read facts from the rows of `pip freeze`, `pip list`, `conda list` and uv's output."""

from __future__ import annotations

import re

from dsenv.doctor.facts import LISTED, Facts

# Every row that `state_package` reads holds one of these words.
ROW_WORDS = "deepspeed numpy pydantic setuptools colossalai torch pytorch python nvcc gxx gxxlinux gxximpllinux runtime"
RUNTIME_FACT = "runtime_cuda"  # followed by the major version, as wheels of several may be installed
_ROW = re.compile(
    r"(?:[+] )?(?P<name>[a-z][a-z0-9.-]{1,60})(?:===?|=| (?=\d))(?P<version>\d[\w.+!]{0,50})"
    r"(?:[= ](?P<build>[\w.+<>]{1,60}))?(?: (?P<channel>\S{1,200}))?"
)
_OWN_FACTS = ("deepspeed", "numpy", "pydantic", "setuptools", "colossalai")


def read_row(facts: Facts, folded: str, evidence: str) -> None:
    """Record the package in a folded line, if the line is a row of a listing."""
    row = _ROW.fullmatch(folded.removeprefix("- "))
    if not row:
        return
    name, build = row["name"], row["build"] or ""
    # uv lists what it removed, with a minus, just before what it added.
    if folded.startswith("+ ") and name in facts.known and facts.known[name].rank == LISTED:
        del facts.known[name]
    is_prose = build and not re.search(r"\d|<pip>", build)
    if not is_prose:
        state_package(facts, name, row["version"], evidence, build)


def state_package(facts: Facts, name: str, version: str, evidence: str, build: str = "") -> None:
    """Record what an installed package says about the stack, if anything."""
    major = version.partition(".")[0]
    series = ".".join(version.split(".")[:2])
    if name in _OWN_FACTS:
        facts.state(name, version, evidence, LISTED)
    elif name in ("torch", "pytorch"):
        facts.state("torch", version, evidence, LISTED)
        if name == "pytorch":
            facts.state("torch_from_conda", "yes", evidence)
        if variant := re.search(r"cu(?:da)?(\d\d)\.?(\d)|cpu", build):
            facts.state("torch_variant", variant[1] + variant[2] if variant[1] else "cpu", evidence, LISTED)
    elif name == "python":
        facts.state("python", series, evidence, LISTED)
    elif name in ("cuda-nvcc", "cuda-nvcc-impl"):
        facts.state("nvcc", series, evidence, LISTED)
    elif re.fullmatch(r"gxx(impl)?(linux-\w+)?", name):
        facts.state("gxx", major, evidence, LISTED)
    elif name == "pytorch-cuda" or re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", name):
        facts.state(f"{RUNTIME_FACT} {major[:2]}", series, evidence, LISTED)
