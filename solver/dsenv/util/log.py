"""The logger that `-v` shows. Every record is at the DEBUG level, and has its credentials masked."""

from __future__ import annotations

import logging
import os
import re
from urllib.parse import quote

from dsenv.errors import redact

_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(KEY|PAT)($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value, such as "false", would mask ordinary words
_URL = re.compile(r"\bhttps?://[^\s'\"]+")
# Some hosted indexes put the token in the path. It looks like a hash or a UUID, and so those are masked too.
_TOKEN_IN_PATH = re.compile(r"(?<=/)(?:(?=[A-Za-z_]*\d)\w{16,}|[0-9a-f]{8}-[0-9a-f-]{27})(?=/)")


def mask(text: str) -> str:
    """Hide whatever may be a credential. This hides more than `redact` does, as a log shows every address in full."""
    for name, value in dict(os.environ).items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***").replace(quote(value, safe=""), "***")
    return _URL.sub(_mask_url, redact(text))


def _mask_url(found: re.Match[str]) -> str:
    address, has_query, _ = found[0].partition("?")
    address = _TOKEN_IN_PATH.sub("***", address)
    return f"{address}?***" if has_query else address


def _mask_record(record: logging.LogRecord) -> bool:
    record.msg = mask(record.getMessage())
    record.args = None
    return True


log = logging.getLogger("dsenv")
log.addFilter(_mask_record)
