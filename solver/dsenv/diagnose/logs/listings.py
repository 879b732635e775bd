"""Read packages' versions: from the rows of pip, conda and uv, from the `env` commands of frameworks, and as typed."""

from __future__ import annotations

import re

from dsenv.diagnose.facts import LISTED, TYPED, Facts
from dsenv.diagnose.logs.package_names import PackageNames

# Every row that `state_package` reads holds one of these words, or a package's name.
ROW_WORDS = "python python: nvcc gxx gxxlinux gxximpllinux runtime cpuonly cudatoolkit nccl name:"
RUNTIME_FACT = "runtime_cuda"  # followed by the major version, as wheels of several may be installed
_ROW = re.compile(
    r"(?:[+] )?(?P<name>[a-z][a-z0-9.-]{1,60})(?:===?|=| (?=\d))(?P<version>\d[\w.+!]{0,50})"
    r"(?:[= ](?P<build>[\w.+<>]{1,60}))?(?: (?P<channel>\S{1,200}))?"
)
_TYPED = re.compile(
    r"(?<![\w/.-])(?P<name>[a-z][a-z0-9-]{1,40}?)(?:[ .]?version| ?版本)?(?: \([\w?]{1,20}\))?['\"]?"
    r" ?(?:===?|[=:|\uff1a是为(-]|is)? ?['\"]?v?(?<![a-uw-z0-9])(?P<version>\d+\.\d+[a-z0-9.+]{0,30})"
)
# A line with one of these speaks of a version that is not the installed one.
_NOT_INSTALLED = re.compile(
    r"\b(?:install|requir|remov|deprecat|upgrad|downgrad|updat|since|before|after|than|work|tri|only|support|need|from"
    r"|until|should|must|collect|download|uninstall|found|warn|error|least|or\b|chang|compil|build|fix|revert|[<>])"
)
_FILLERS = re.compile(r"\b(?:i|i'm|am|we|use|using|used|with|and|my|env\w*|versions?|is|are|on|have|the|running|run)\b")
_MOST_OTHER_WORDS = 4


class ListingReader:
    def __init__(self, facts: Facts, names: PackageNames) -> None:
        self.facts = facts
        self.names = names
        self._shown = ""  # the package whose `pip show` is being read

    def read(self, folded: str, evidence: str) -> None:
        """Record the versions in a folded line."""
        if folded.startswith("name: "):
            self._shown = self.names.known(folded.removeprefix("name: "))
        elif self._shown and (version := re.fullmatch(r"version: (\d\S*)", folded)):
            state_package(self.facts, self._shown, version[1], f"{evidence} ({self._shown})")
            self._shown = ""
        elif not self._read_row(folded, evidence):
            self._read_typed(folded, evidence)

    def _read_row(self, folded: str, evidence: str) -> bool:
        row = _ROW.fullmatch(folded.removeprefix("- "))
        if not row:
            return False
        name, build = row["name"], row["build"] or ""
        if build and not re.search(r"\d|<pip>|^cpu$|^cuda$", build):
            return False
        if name != "pytorch":
            name = self.names.known(name) or name
        known, version = self.facts.known, row["version"].rstrip(".+")
        # uv lists what it removed, with a minus, just before what it added.
        if folded.startswith("+ ") and name in known and known[name].rank == LISTED:
            del known[name]
        if self.names.known(name):
            state_package(self.facts, name, version, evidence, build)
        else:
            _state_other_row(self.facts, name, version, evidence, build)
        return True

    def _read_typed(self, folded: str, evidence: str) -> None:
        """Take the versions in a line that says little else."""
        is_summary = folded.startswith("successfully installed ")
        rest = _FILLERS.sub("", _TYPED.sub("", folded))
        if not is_summary and (_NOT_INSTALLED.search(folded) or len(re.findall(r"[a-z]\w+", rest)) > _MOST_OTHER_WORDS):
            return
        for found in _TYPED.finditer(folded):
            version = found["version"].rstrip(".+")
            if found["name"] == "python":
                self.facts.state("python", ".".join(version.split(".")[:2]), evidence, TYPED)
            elif name := self.names.known(found["name"]):
                self.facts.state(name, version, evidence, TYPED)


def state_package(facts: Facts, name: str, version: str, evidence: str, build: str = "") -> None:
    """Record an installed package. conda's name for torch, and its build, say more."""
    if name not in ("torch", "pytorch"):
        facts.state(name, version, evidence, LISTED)
        return
    facts.state("torch", version, evidence, LISTED)
    if name == "pytorch":
        facts.state("torch_from_conda", "yes", evidence)
    if variant := re.search(r"cu(?:da)?(\d\d)\.?(\d)|cpu", build):
        facts.state("torch_variant", variant[1] + variant[2] if variant[1] else "cpu", evidence, LISTED)


def _state_other_row(facts: Facts, name: str, version: str, evidence: str, build: str) -> None:
    """Record what a row says about the stack, if anything."""
    major = version.partition(".")[0]
    series = ".".join(version.split(".")[:2])
    if name == "python":
        facts.state("python", series, evidence, LISTED)
    elif name in ("cuda-nvcc", "cuda-nvcc-impl"):
        facts.state("nvcc", series, evidence, LISTED)
    elif re.fullmatch(r"gxx(impl)?(linux-\w+)?", name):
        facts.state("gxx", major, evidence, LISTED)
    elif name == "pytorch-cuda" or re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", name):
        facts.state(f"{RUNTIME_FACT} {major[:2]}", series, evidence, LISTED)
    elif re.fullmatch(r"nvidia-(nccl|cublas)-cu\d\d", name):
        facts.state(name, version, evidence, LISTED)
    elif name == "cpuonly" or (name, build) == ("pytorch-mutex", "cpu"):
        facts.state("conda_is_cpu_only", "yes", evidence)
