"""Run programs as the examined environment would, in a scratch folder, and record what fails."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from dsenv.diagnose.evidence import Evidence, known_finding
from dsenv.diagnose.facts import Facts
from dsenv.diagnose.live.environment import LiveEnvironment
from dsenv.diagnose.read_log import read_output
from dsenv.model.finding import Finding, Severity
from dsenv.util import process
from dsenv.util.first_error import first_error


@dataclass(frozen=True)
class Trial:
    """What the live checks share."""

    environment: LiveEnvironment
    evidence: Evidence
    scratch: Path

    @property
    def facts(self) -> Facts:
        return self.evidence.facts

    def observe(self, code: str, evidence: str, severity: Severity = "error") -> None:
        """Record a finding whose code signatures.toml describes."""
        self.evidence.observed.append(known_finding(code, severity, [evidence]))

    @property
    def own_variables(self) -> dict[str, str]:
        """These keep a program from writing to the environment or to the user's caches."""
        caches = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR")
        return dict.fromkeys(caches, str(self.scratch)) | {"PYTHONDONTWRITEBYTECODE": "1"}

    def run(self, *command: str | Path, timeout: float = 120) -> process.ProcessResult:
        variables = self.environment.environ | self.own_variables | {"LC_ALL": "C"}
        return process.run(command, env=variables, cwd=self.scratch, timeout=timeout, merge=True)

    def attempt(self, what: str, *command: str | Path, timeout: float = 120) -> process.ProcessResult:
        """Run a command.

        If it fails, its output is read as a log is, and a cause that no signature knows is a finding.
        """
        result = self.run(*command, timeout=timeout)
        if not result.ok:
            output = f"{result.output}\n{result.why_it_failed()}"
            read_output(self.evidence, output, with_facts=False)
            cause = first_error(output) or result.why_it_failed()
            self.evidence.unexplained.append(Finding("failed", "error", f"{what} fails.", cause, ""))
        return result
