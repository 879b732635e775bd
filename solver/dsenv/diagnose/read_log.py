"""Read a log into evidence: the lines that match a signature, and the facts that it states."""

from __future__ import annotations

import io
import re
from collections import deque
from typing import BinaryIO

from dsenv.diagnose.evidence import Evidence, Quote
from dsenv.diagnose.logs.listings import ROW_WORDS, ListingReader
from dsenv.diagnose.logs.package_names import PackageNames
from dsenv.diagnose.logs.signatures import OUT_OF_MEMORY, SYMPTOM, Signature, known_patterns
from dsenv.masking import redact
from dsenv.util.log_lines import Line, interesting_lines, words_of
from dsenv.util.tracebacks import WORD_SETS, Failure, TracebackReader

_ADVICE_REACH = 15  # how many lines belong to advice that ends in a colon
_CONTEXT = 8  # how many lines back a signature's `after` looks
_WIDEST_QUOTE = 320
_WIDEST_LISTING = 3000


def read_log(evidence: Evidence, stream: BinaryIO, origin: str) -> None:
    """Read what the user pasted. Raise an InputError, which names `origin`, if it is empty or is no text."""
    _read(evidence, stream, origin, numbered=True, with_facts=True)


def read_output(evidence: Evidence, text: str, *, with_facts: bool) -> None:
    """Read what a program that dsenv ran printed."""
    if re.search(r"\w", text):
        _read(evidence, io.BytesIO(text.encode(errors="replace")), "the output", numbered=False, with_facts=with_facts)


def _read(evidence: Evidence, stream: BinaryIO, origin: str, *, numbered: bool, with_facts: bool) -> None:
    patterns = known_patterns()
    recent: deque[Line] = deque(maxlen=_CONTEXT)
    advice_until = 0
    names = PackageNames(evidence.facts.table)
    listings, tracebacks = ListingReader(evidence.facts, names), TracebackReader(evidence.failures)
    word_sets = [frozenset(words_of(text).split()) for text in (*WORD_SETS, *names.spellings())]
    for line in interesting_lines(stream, origin, [*patterns.word_sets(ROW_WORDS), *word_sets]):
        starts_advice = bool(patterns.advice.match(line.folded))
        if _introduces_a_block(line):
            advice_until = line.number + _ADVICE_REACH if starts_advice else 0
        # What a commenter suggests is no fact about the environment that failed.
        if not starts_advice and line.number > advice_until:
            quote = Quote(_shortened(line), line.number if numbered else None)
            failure = None if line.last else tracebacks.read(line, str(quote))
            _read_signatures(evidence, line, quote, recent, failure)
            if with_facts:
                _read_facts(evidence, line, str(quote))
            if with_facts and len(line.text) < _WIDEST_LISTING and not (failure and failure.quote == str(quote)):
                listings.read(line.folded, str(quote))
        recent.append(line)


def _introduces_a_block(line: Line) -> bool:
    return line.folded.endswith(":") and line.text[:1].isupper() and not re.match(r"traceback|\S*error:", line.folded)


def _shortened(line: Line) -> str:
    text = redact(line.text)
    return text if len(text) <= _WIDEST_QUOTE else f"{text[:120]} ... {text[-190:]}"


def _read_signatures(
    evidence: Evidence, line: Line, quote: Quote, recent: deque[Line], failure: Failure | None
) -> None:
    matching = [signature for signature, _ in known_patterns().signatures.matches(line)]
    for signature in dict.fromkeys(matching):
        if _fits_context(signature, line, recent):
            evidence.add_match(signature, quote)
            if failure:
                evidence.failure_of.setdefault(signature, failure)
                failure.is_explained |= signature.code == OUT_OF_MEMORY or signature.code == SYMPTOM
                failure.is_explained |= signature.names_a_cause and not (signature.weak or signature.rule)


def _fits_context(signature: Signature, line: Line, recent: deque[Line]) -> bool:
    """Return whether a line that matches a signature's pattern also meets its other conditions."""
    if signature.last != line.last:
        return False
    if signature.unless and re.search(signature.unless, line.folded):
        return False
    if re.match(r"[\W\d]{0,40}(raise|assert) ", line.folded):  # source code that a traceback shows
        return False
    frames = [earlier.folded for earlier in recent if earlier.folded.startswith("file ")]
    if signature.unless_after and frames and re.search(signature.unless_after, frames[-1]):
        return False
    if signature.after:
        nearby = [earlier for earlier in recent if line.number - earlier.number <= _CONTEXT]
        return any(re.search(signature.after, earlier.folded) for earlier in nearby)
    return True


def _read_facts(evidence: Evidence, line: Line, quote: str) -> None:
    for rank, found in known_patterns().facts.matches(line):
        for name, value in found.groupdict().items():
            if value:
                evidence.facts.state(name, value.strip(), quote, rank)
