"""Gather the error lines and the facts from text, and weigh them into findings."""

from __future__ import annotations

import io
import re
from collections import deque
from dataclasses import dataclass, field
from typing import BinaryIO

from dsenv.doctor.clashes import candidates, find_clashes, possible_torches, torch_cuda
from dsenv.doctor.facts import LISTED, ROW_WORDS, Facts
from dsenv.doctor.logs.lines import Line, interesting_lines
from dsenv.doctor.logs.signatures import Signature, knowledge
from dsenv.errors import redact
from dsenv.model.finding import Finding, Severity

_MOST_EVIDENCE = 3
_ADVICE_REACH = 15  # lines after advice that ends in a colon
_NOT_CAUSES = ("symptom", "unrelated", "built")


@dataclass
class Case:
    facts: Facts
    hits: dict[Signature, list[str]] = field(default_factory=dict)  # in the order of their first lines
    last_seen: dict[str, int] = field(default_factory=dict)  # the place of each code's last hit among all hits
    observed: list[Finding] = field(default_factory=list)  # from looking at a live environment
    unexplained: list[Finding] = field(default_factory=list)  # failures, reported if nothing names their cause

    def read_text(self, text: str, *, facts: bool = True) -> None:
        if re.search(r"\w", text):
            self.read(io.BytesIO(text.encode(errors="replace")), "the output", numbered=False, facts=facts)

    def read(self, stream: BinaryIO, origin: str, *, numbered: bool = True, facts: bool = True) -> None:
        known = knowledge()
        recent: deque[Line] = deque(maxlen=8)
        advice_until = 0
        for line in interesting_lines(stream, origin, known.wanted(ROW_WORDS)):
            label = f"line {line.number}: " if numbered else ""
            is_advice = bool(known.advice.match(line.folded))
            if line.folded.endswith(":") and line.text[:1].isupper() and not line.folded.startswith("traceback"):
                advice_until = line.number + _ADVICE_REACH if is_advice else 0
            quoted = is_advice or line.number <= advice_until
            for signature in dict.fromkeys(signature for signature, _ in known.signatures.matches(line)):
                if not quoted and _counts(signature, line, recent):
                    self._hit(signature, label, line)
            for rank, found in known.facts.matches(line) if facts and not quoted else ():
                for name, value in found.groupdict().items():
                    if value:
                        self.facts.state(name, value.strip(), label + _shown(line), rank)
            if facts and not quoted and len(line.text) < 320:
                self.facts.read_row(line.folded, label + _shown(line))
            recent.append(line)

    def _hit(self, signature: Signature, label: str, line: Line) -> None:
        lines = self.hits.setdefault(signature, [])
        self.last_seen[signature.code] = self.last_seen["anything"] = self.last_seen.get("anything", 0) + 1
        if len(lines) < _MOST_EVIDENCE and not any(earlier.endswith(_shown(line)) for earlier in lines):
            lines.append(label + _shown(line))

    def _lines_of(self, code: str) -> list[str]:
        return [line for signature, lines in self.hits.items() if signature.code == code for line in lines]

    def findings(self) -> list[Finding]:
        """Root cause first: what a tool said outranks what the versions imply, and that outranks an ambiguous line."""
        symptoms = self._lines_of("symptom")
        causes = {signature: lines for signature, lines in self.hits.items() if signature.code not in _NOT_CAUSES}
        if symptoms:  # then the paste did not end in a hang
            causes = {signature: lines for signature, lines in causes.items() if not signature.last}
        # What came before a successful build, in a log without a failed one, did no harm. Nor did a clash of versions
        # where ops were built, or where the run died of something else.
        built = self.last_seen.get("built", 0) if not symptoms else 0
        survived = {signature for signature in causes if self.last_seen[signature.code] < built}
        harmless = not symptoms and causes.keys() <= survived and bool(built or self._lines_of("unrelated"))
        clashes = [
            explained(
                clash.code, "error" if clash.certain and not harmless else "warning", clash.evidence, clash.sentence
            )
            for clash in find_clashes(self.facts)
            if clash.certain or symptoms
        ]
        stated = [
            explained(signature.code, "warning" if signature in survived else "error", lines)
            for signature, lines in causes.items()
            if not signature.weak and not any(other.code == signature.yields_to for other in causes)
        ]
        cuda = self.facts.known.get("torch_cuda")
        if symptoms and cuda and cuda.value == "none":
            clashes.append(explained("torch-cpu-only", "error", [cuda.evidence]))
        gpus = [{"gpu": gpu} for gpu, _ in self.facts.gpus.values()]
        weak = [
            explained(signature.code, "error", lines)
            for signature, lines in sorted(causes.items(), key=lambda hit: not hit[0].when.ranges)
            if signature.weak
            and signature not in survived
            and not self._contradicted(signature)
            and (not signature.when.ranges or any(map(signature.when.applies, gpus)))
        ]
        found = _merged([*self.observed, *stated, *clashes])
        if not any(finding.severity == "error" for finding in found):
            found = _merged([*(weak or self.unexplained)[:1], *found])
        found.sort(key=lambda finding: ("error", "warning", "note").index(finding.severity))
        solved = any(finding.severity == "error" for finding in found)
        return [*found, *self._remarks(symptoms, solved)]

    def _contradicted(self, signature: Signature) -> bool:
        """A line cannot mean that torch lacks code for a GPU that the table says it has code for."""
        torches, gpus = possible_torches(self.facts), self.facts.gpus
        covered = all(any(arch.runs_on(gpu) for arch in torch.archs) for torch in torches for gpu in gpus)
        return signature.code.startswith("torch-too-") and bool(torches and gpus) and covered

    def _remarks(self, symptoms: list[str], solved: bool) -> list[Finding]:
        remarks = []
        if symptoms and not solved:
            remarks.append(
                Finding(
                    "cause-not-shown",
                    "warning",
                    "An op failed to build, and nothing here says why.",
                    "",
                    self._next_step(),
                )
            )
        if symptoms:
            message = "These lines are symptoms: any failed build ends in them."
            remarks.append(Finding("symptom", "note", message, "\n".join(symptoms), ""))
        if unrelated := self._lines_of("unrelated"):
            message = "The run ran out of memory, which is no fault of the toolchain."
            remarks.append(Finding("out-of-memory", "note", message, unrelated[0], ""))
        banner, nvcc = self.facts.known.get("banner"), self.facts.version("nvcc")
        if banner and not solved and nvcc and banner.value != str(nvcc):
            agree = f" nvcc and torch agree on {nvcc}." if nvcc == torch_cuda(self.facts) else ""
            message = f"nvidia-smi's CUDA {banner.value} is only the newest that the driver runs, not a toolkit.{agree}"
            remarks.append(Finding("driver-ceiling", "note", message, banner.evidence, ""))
        return remarks

    def _next_step(self) -> str:
        steps = ["Run `dsenv doctor --build` in that environment, or paste the log from the first `FAILED:` line on."]
        if toolkits := candidates(self.facts).get("cuda"):
            if "gxx" not in self.facts.known:
                steps.append(f"No g++ is listed: nvcc {toolkits[0]} needs g++ {toolkits[0].gxx} or older.")
            if self.facts.known["nvcc"].rank == LISTED:
                steps.append("conda puts CUDA's libraries in lib, and older DeepSpeeds look only in lib64.")
        missing = [
            what
            for what, name in (("ds_report", "deepspeed"), ("nvcc --version", "nvcc"), ("nvidia-smi", "driver"))
            if name not in self.facts.known
        ]
        return "\n".join([*steps, *([f"The output of {' and '.join(missing)} would help too."] if missing else [])])


def explained(code: str, severity: Severity, evidence: list[str] | tuple[str, ...], sentence: str = "") -> Finding:
    means, fix = knowledge().codes.get(code, ("", ""))
    return Finding(code, severity, f"{sentence}." if sentence else means, "\n".join(evidence), fix)


def _counts(signature: Signature, line: Line, recent: deque[Line]) -> bool:
    if signature.last != line.last or (signature.unless and re.search(signature.unless, line.folded)):
        return False
    if re.match(r"\W*\d*\W*(raise|assert) ", line.folded):  # source code that a traceback shows
        return False
    frames = [earlier.folded for earlier in recent if earlier.folded.startswith("file ")]
    if signature.unless_after and frames and re.search(signature.unless_after, frames[-1]):
        return False
    near = (earlier for earlier in recent if line.number - earlier.number <= 8)
    return not signature.after or any(re.search(signature.after, earlier.folded) for earlier in near)


def _merged(findings: list[Finding]) -> list[Finding]:
    """One for each code. A later one adds its evidence."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        first = merged.setdefault(finding.code, finding)
        lines = dict.fromkeys((*first.evidence.splitlines(), *finding.evidence.splitlines()))
        severity = "error" if "error" in (first.severity, finding.severity) else first.severity
        merged[finding.code] = Finding(first.code, severity, first.message, "\n".join(list(lines)[:6]), first.fix)
    return list(merged.values())


def _shown(line: Line) -> str:
    text = redact(line.text)
    return text if len(text) <= 320 else f"{text[:120]} ... {text[-190:]}"
