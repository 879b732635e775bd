"""Weigh the evidence into findings, with the root cause first.

What was observed or what a tool said outranks what the versions imply, and that outranks an ambiguous line.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from dsenv.doctor.clashes import find_clashes
from dsenv.doctor.evidence import Evidence, known_finding
from dsenv.doctor.facts import LISTED, NO_CUDA, Facts
from dsenv.doctor.logs.signatures import OP_WAS_BUILT, OUT_OF_MEMORY, SYMPTOM, Signature
from dsenv.doctor.possibilities import possible_toolkits, possible_torches, torch_cuda
from dsenv.model.finding import SEVERITIES, Finding, Severity
from dsenv.table.comparisons import TORCH_HAS_CODE
from dsenv.util.log import log

_MOST_EVIDENCE_LINES = 6


def weigh(evidence: Evidence) -> list[Finding]:
    findings = _one_for_each_code([*evidence.observed, *_stated_causes(evidence), *_implied_causes(evidence)])
    if not has_error(findings):
        guesses = [*_ambiguous_causes(evidence), *evidence.unexplained]
        findings = _one_for_each_code([*guesses[:1], *findings])
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    findings += _remarks(evidence, cause_is_known=has_error(findings))
    for name, fact in evidence.facts.known.items():
        log.debug("decided: %s is %s, from: %s", name, fact.value, fact.evidence)
    for finding in findings:
        log.debug("decided: report %s as %s", finding.code, finding.severity)
    return findings


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _a_build_failed(evidence: Evidence) -> bool:
    return bool(evidence.quotes_of(SYMPTOM))


def _matched_causes(evidence: Evidence) -> list[Signature]:
    causes = [signature for signature in evidence.matches if signature.names_a_cause]
    if _a_build_failed(evidence):  # then the log did not end in a hang
        return [signature for signature in causes if not signature.last]
    return causes


def _did_no_harm(evidence: Evidence, signature: Signature) -> bool:
    """Return whether an op was built after the signature's last line, in a log in which no build failed."""
    return not _a_build_failed(evidence) and evidence.last_seen(signature.code) < evidence.last_seen(OP_WAS_BUILT)


def _stated_causes(evidence: Evidence) -> Iterator[Finding]:
    causes = _matched_causes(evidence)
    codes = {signature.code for signature in causes}
    for signature in causes:
        if not signature.weak and signature.yields_to not in codes:
            severity: Severity = "warning" if _did_no_harm(evidence, signature) else "error"
            yield known_finding(signature.code, severity, evidence.matches[signature])


def _implied_causes(evidence: Evidence) -> Iterator[Finding]:
    """Yield what the versions imply. A precaution is mentioned only if a build did fail."""
    build_failed = _a_build_failed(evidence)
    versions_worked = _versions_worked(evidence)
    for clash in find_clashes(evidence.facts):
        if clash.is_certain or build_failed:
            severity: Severity = "error" if clash.is_certain and not versions_worked else "warning"
            yield known_finding(clash.code, severity, clash.evidence, clash.sentence)
    cuda = evidence.facts.known.get("torch_cuda")
    if build_failed and cuda and cuda.value == NO_CUDA:
        yield known_finding("torch-cpu-only", "error", [cuda.evidence])


def _versions_worked(evidence: Evidence) -> bool:
    """Return whether the run got as far as building an op or running out of memory, with nothing else wrong."""
    got_far = evidence.quotes_of(OP_WAS_BUILT) or evidence.quotes_of(OUT_OF_MEMORY)
    if _a_build_failed(evidence) or not got_far:
        return False
    return all(_did_no_harm(evidence, signature) for signature in _matched_causes(evidence))


def _ambiguous_causes(evidence: Evidence) -> Iterator[Finding]:
    """Yield what the weak signatures say where the facts allow it. One that the facts narrow down comes first."""
    facts = evidence.facts
    weak = [signature for signature in _matched_causes(evidence) if signature.weak]
    for signature in sorted(weak, key=lambda signature: not signature.when.ranges):
        if _did_no_harm(evidence, signature) or _table_contradicts(facts, signature):
            continue
        if not signature.when.ranges or any(signature.when.applies({"gpu": seen.gpu}) for seen in facts.gpus.values()):
            yield known_finding(signature.code, "error", evidence.matches[signature])


def _table_contradicts(facts: Facts, signature: Signature) -> bool:
    """A line cannot mean that torch lacks code for a GPU that the table says it has code for."""
    rules = [rule for rule in facts.table.rules if rule.test == TORCH_HAS_CODE]
    if not any(signature.code in (rule.code, rule.code_for_old_gpu) for rule in rules):
        return False
    torches = possible_torches(facts)
    return bool(torches and facts.gpus) and all(torch.has_code_for(gpu) for torch in torches for gpu in facts.gpus)


def _one_for_each_code(findings: list[Finding]) -> list[Finding]:
    """Merge the findings of each code into the first. A later one adds its evidence, and can make it an error."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        first = merged.get(finding.code, finding)
        lines = list(dict.fromkeys((*first.evidence.splitlines(), *finding.evidence.splitlines())))
        severity = "error" if finding.severity == "error" else first.severity
        merged[finding.code] = replace(first, severity=severity, evidence="\n".join(lines[:_MOST_EVIDENCE_LINES]))
    return list(merged.values())


def _remarks(evidence: Evidence, *, cause_is_known: bool) -> Iterator[Finding]:
    """Yield what is worth saying that is no cause."""
    facts = evidence.facts
    if symptoms := evidence.quotes_of(SYMPTOM):
        if not cause_is_known:
            message = "An op failed to build, and nothing here says why."
            yield Finding("cause-not-shown", "warning", message, "", "\n".join(_next_steps(facts)))
        message = "These lines are symptoms: any failed build ends in them."
        yield Finding("symptom", "note", message, "\n".join(map(str, symptoms)), "")
    if out_of_memory := evidence.quotes_of(OUT_OF_MEMORY):
        message = "The run ran out of memory, which is no fault of the toolchain."
        yield Finding("out-of-memory", "note", message, str(out_of_memory[0]), "")
    banner, nvcc = facts.known.get("banner"), facts.version("nvcc")
    if banner and nvcc and banner.value != str(nvcc) and not cause_is_known:
        message = f"nvidia-smi's CUDA {banner.value} is only the newest that the driver runs, not a toolkit."
        if nvcc == torch_cuda(facts):
            message += f" nvcc and torch agree on {nvcc}."
        yield Finding("driver-ceiling", "note", message, banner.evidence, "")


def _next_steps(facts: Facts) -> Iterator[str]:
    yield "Run `dsenv doctor --build` in that environment, or paste the log from the first `FAILED:` line on."
    if toolkits := possible_toolkits(facts):
        if "gxx" not in facts.known:
            yield f"No g++ is listed: nvcc {toolkits[0]} needs g++ {toolkits[0].gxx} or older."
        if facts.known["nvcc"].rank == LISTED:
            yield "conda puts CUDA's libraries in lib, and older DeepSpeeds look only in lib64."
    commands = {"deepspeed": "ds_report", "nvcc": "nvcc --version", "driver": "nvidia-smi"}
    if missing := [command for name, command in commands.items() if name not in facts.known]:
        yield f"The output of {' and '.join(missing)} would help too."
