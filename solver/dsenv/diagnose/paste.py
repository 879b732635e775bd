"""Diagnose error output by the signatures in `data/signatures.toml`."""

from __future__ import annotations

import re

from dsenv.diagnose.finding import ERROR, Finding
from dsenv.files import data_file, parse_toml


def diagnose_text(text: str) -> tuple[Finding, ...]:
    findings = []
    for code, row in parse_toml(data_file("signatures.toml").read_text(), "signatures.toml", "bad-table").items():
        if found := re.search(f"^.*(?:{'|'.join(row['lines'])}).*$", text, re.MULTILINE):
            findings.append(Finding(code, ERROR, row["message"], found[0].strip()[:400], row["fix"]))
    return tuple(findings)
