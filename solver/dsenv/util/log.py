"""The logger that `-v` shows. Every record is at the DEBUG level, and has its credentials masked."""

from __future__ import annotations

import logging

from dsenv.masking import redact, redact_variables


def _mask_record(record: logging.LogRecord) -> bool:
    record.msg = redact(redact_variables(record.getMessage()))
    record.args = None
    return True


log = logging.getLogger("dsenv")
log.addFilter(_mask_record)
