"""Pick out of a build log the first line that says what is really wrong."""

from __future__ import annotations

import re

_TOOL_ERROR = re.compile(
    r"\berror(?: #\d+(?:-D)?)?: |\bfatal\s*: |#error "
    r"|: cannot find -l|: undefined reference to |: (?:command )?not found$"
)
_EXCEPTION = re.compile(r"\s*(?:[\w.]+\.)?\w*(?:Error|Exception): ")
# What follows from any failed build, and wrappers' summaries of it.
_SYMPTOM = re.compile(
    r"has no attribute 'ds_opt_\w+'|Error building extension|CalledProcessError|ld returned \d+ exit status"
    r"|^\s*error: (?:command|subprocess|Failed to)|\.so: cannot open shared object file.*torch_extensions"
    # Probes for optional libraries fail in healthy builds.
    r"|cannot find -l(?:aio|cufile)\b|libcufile\.so"
)


def first_error(log: str) -> str:
    """Return a compiler's or linker's first error, or else the exception that ended the run, or else nothing."""
    lines = [line.strip()[:600] for line in log.splitlines() if not _SYMPTOM.search(line[:600])]
    for line in lines:
        if _TOOL_ERROR.search(line):
            return line
    exceptions = [line for line in lines if _EXCEPTION.match(line)]
    return exceptions[-1] if exceptions else ""
