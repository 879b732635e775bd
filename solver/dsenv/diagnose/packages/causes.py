"""The package faults that a log's errors show."""

from __future__ import annotations

import re
from dataclasses import replace

from packaging.requirements import Requirement

from dsenv.diagnose.evidence import Evidence, PackageFinding, known_finding
from dsenv.diagnose.logs.package_names import PackageNames
from dsenv.diagnose.logs.signatures import Signature, known_patterns
from dsenv.diagnose.packages.advice import is_met, package_finding, pip_install
from dsenv.diagnose.packages.owners import IN_SITE_PACKAGES, caller_in
from dsenv.diagnose.packages.rules import finding_of_rule, release_that_fits
from dsenv.diagnose.packages.shapes import TracebackReader
from dsenv.diagnose.packages.stated import stated_requirement
from dsenv.diagnose.possibilities import torch_cuda
from dsenv.model.finding import Finding
from dsenv.util.tracebacks import Failure

_COMPANIONS = ("torchvision", "torchaudio")
_CUDA_LIBRARY = re.compile(r"lib(?:cudart|cublas|cublasLt|nvrtc|cusparse)\.so\.(\d+)[.\d]*: cannot open shared")


def finding_of_signature(evidence: Evidence, names: PackageNames, signature: Signature) -> Finding | None:
    """Return what a signature's lines mean. A finding about a binary names the package that has it."""
    facts, quotes = evidence.facts, list(map(str, evidence.matches[signature]))
    if signature.rule:
        return finding_of_rule(evidence, signature)
    package = _package_with_the_binary(names, quotes[0], evidence.failure_of.get(signature))
    if signature.needs and is_met(facts, Requirement(signature.needs)):
        return None
    if signature.needs.startswith("python"):
        finding = known_finding(signature.code, "error", quotes, signature.means)
        return PackageFinding(**vars(finding), needs=(signature.needs,))
    if signature.needs:
        packages = (Requirement(signature.needs).name, package)
        return package_finding(facts, f"{signature.means}.", quotes, packages, [signature.needs], code=signature.code)
    return _with_a_release(evidence, known_finding(signature.code, "error", quotes, signature.means, package), package)


def finding_of_failures(evidence: Evidence, names: PackageNames) -> Finding | None:
    """Return the first package fault among the exceptions. One that was caught counts only if no other tells."""
    by_rule = [
        failure for other, failure in evidence.failure_of.items() if other.rule and finding_of_rule(evidence, other)
    ]
    found = []
    for failure in sorted(evidence.failures, key=lambda failure: failure.was_handled):
        if failure.is_explained or any(failure is other for other in by_rule):
            if failure.frames and not failure.was_handled:
                break  # what follows may be its consequence
        elif finding := _finding_of_failure(evidence, names, failure):
            found.append(finding)
    return min(found, key=lambda finding: finding.severity != "error", default=None)


def _finding_of_failure(evidence: Evidence, names: PackageNames, failure: Failure) -> Finding | None:
    finding = (
        _for_other_cuda(evidence, names, failure)
        or TracebackReader(evidence, names, failure).finding()
        or stated_requirement(failure, evidence.facts, names)
    )
    lacks_torch = isinstance(finding, PackageFinding) and finding.needs == ("torch",)
    if lacks_torch and "isolated_build" in evidence.facts.known:
        return known_finding("build-isolation", "error", [failure.quote])
    return finding


def _for_other_cuda(evidence: Evidence, names: PackageNames, failure: Failure) -> Finding | None:
    """torch has loaded its own CUDA by the time that another package's library asks for one."""
    found, package = _CUDA_LIBRARY.search(failure.message), caller_in(failure, names).package
    cuda = torch_cuda(evidence.facts)
    if not found or package in ("", "torch", "deepspeed") or (cuda and cuda.major == int(found[1])):
        return None
    sentence = f"{package} is built for CUDA {found[1]}, and torch brings {f'CUDA {cuda}' if cuda else 'another'}"
    return _with_a_release(
        evidence, known_finding("wheel-for-other-cuda", "error", [failure.quote], sentence, package), package
    )


def _package_with_the_binary(names: PackageNames, quote: str, failure: Failure | None) -> str:
    lines = [line for line in failure.message.splitlines() if ".so" in line] if failure else []
    paths = IN_SITE_PACKAGES.findall(lines[0] if lines else quote)
    if paths:
        return names.of_folder(paths[-1])
    if named := re.search(r"operator (\w+)::|PyTorch and (\w+) were compiled", quote):
        return names.known(named[1] or named[2])
    return caller_in(failure, names).package if failure else ""


def _with_a_release(evidence: Evidence, finding: Finding, package: str) -> Finding:
    """Put a release that fits this torch before advice that names none, if the table knows one."""
    described, facts = known_patterns().codes.get(finding.code), evidence.facts
    if not described or "{package}" not in described.fix or package in ("", "torch", "deepspeed"):
        return finding
    finding = PackageFinding(**vars(finding), packages=(package,))
    if finding.code == "torch-abi-mismatch" and (
        pin := release_that_fits(facts, package) or _companion(evidence, package)
    ):
        command = f"{pip_install(facts, pin)} --force-reinstall --no-deps --no-cache-dir"
        if package in _COMPANIONS:
            command += "\nAdd the --index-url that your torch came from, if that was not PyPI."
        return replace(finding, fix=f"{command}\nOr: {finding.fix}", needs=(pin,))
    return finding


def _companion(evidence: Evidence, package: str) -> str:
    """Return the torchvision or torchaudio that was released with this torch. Their numbers follow torch's."""
    torch = evidence.facts.version("torch")
    if not torch or torch.major != 2 or package not in _COMPANIONS:
        return ""
    if package == "torchvision":
        return f"torchvision==0.{torch.minor + 15}.*"
    return f"torchaudio==2.{torch.minor}.*" if torch.minor <= 11 else ""
