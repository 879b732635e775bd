"""Everything that was seen in a log or an environment, before it is weighed into findings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dsenv.diagnose.facts import Facts
from dsenv.diagnose.logs.signatures import SYMPTOM, Signature, known_patterns
from dsenv.diagnose.wheels import Wheels
from dsenv.model.finding import Finding, Severity
from dsenv.util.tracebacks import Failure

_MOST_LINES = 3  # for each signature


@dataclass(frozen=True)
class Quote:
    """A line of a log, shortened and without credentials."""

    text: str
    number: int | None  # None for output that the user never saw with line numbers

    def __str__(self) -> str:
        return self.text if self.number is None else f"line {self.number}: {self.text}"


@dataclass(frozen=True)
class PackageFinding(Finding):
    """A finding that another release of some package mends."""

    packages: tuple[str, ...] = ()  # all that have a part in it
    needs: tuple[str, ...] = ()  # each of these requirements would mend it. The first is the best.
    is_avoided: bool = False  # by the solver, with no requirement


@dataclass
class Evidence:
    facts: Facts
    matches: dict[Signature, list[Quote]] = field(default_factory=dict)  # in the order of their first lines
    observed: list[Finding] = field(default_factory=list)  # from looking at a live environment
    unexplained: list[Finding] = field(default_factory=list)  # failures, reported if nothing names their cause
    suspected: list[Finding] = field(default_factory=list)  # from its files. What has really failed comes first.
    failures: list[Failure] = field(default_factory=list)  # the distinct exceptions, in order
    failure_of: dict[Signature, Failure] = field(default_factory=dict)  # where a signature's line is an exception's
    declared: dict[tuple[str, str], str] = field(default_factory=dict)  # live: unmet requirements, by both packages
    wheels: Wheels | None = None  # to ask about a name that the table does not know
    is_live: bool = False  # its versions were seen, and not only read
    _match_count: int = 0
    _last_match: dict[str, int] = field(default_factory=dict)

    def add_match(self, signature: Signature, quote: Quote) -> None:
        self._match_count += 1
        self._last_match[signature.code] = self._match_count
        quotes = self.matches.setdefault(signature, [])
        if len(quotes) < _MOST_LINES and not any(earlier.text.endswith(quote.text) for earlier in quotes):
            quotes.append(quote)

    def quotes_of(self, code: str) -> list[Quote]:
        return [quote for signature, quotes in self.matches.items() if signature.code == code for quote in quotes]

    @property
    def has_failed_build(self) -> bool:
        return bool(self.quotes_of(SYMPTOM))

    def last_seen(self, code: str) -> int:
        """Return the place of the code's last match among all matches, counted from 1. It is 0 if there is none."""
        return self._last_match.get(code, 0)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def known_finding(
    code: str, severity: Severity, evidence: Iterable[Quote | str], sentence: str = "", package: str = ""
) -> Finding:
    """Return a finding with the code's meaning and fix from signatures.toml. `sentence` replaces the meaning."""
    described = known_patterns().codes.get(code)
    message, fix = (described.means, described.fix) if described else ("", "")
    if sentence:
        message = f"{sentence}."
    message = message.replace("{package}", package or "A package")
    return Finding(code, severity, message, "\n".join(map(str, evidence)), fix.replace("{package}", package or "NAME"))
