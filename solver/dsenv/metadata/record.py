"""A wheel's RECORD: the list of its files, with their hashes."""

from __future__ import annotations

import base64
import csv


def read_record(text: str) -> dict[str, str]:
    """Return each file's sha256 as the RECORD spells it, by the file's path. It is "" for a file without one."""
    hashes = {}
    for row in csv.reader(text.replace("\0", "").splitlines()):
        if len(row) >= 2:
            algorithm, _, digest = row[1].partition("=")
            hashes[row[0]] = digest.rstrip("=") if algorithm == "sha256" else ""
    return hashes


def as_in_record(sha256: str) -> str:
    """Spell a hash in hex as a RECORD does."""
    return base64.urlsafe_b64encode(bytes.fromhex(sha256)).decode().rstrip("=")
