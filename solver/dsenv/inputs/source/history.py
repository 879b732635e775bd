"""Ask git when a project's files were last worked on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

from dsenv.fetch.git import run_git

_ACTIVE = timedelta(days=120)


def day_of(root: Path, files: Sequence[str]) -> str:
    """Return the day of these files' last commit. It is "" where git cannot tell, or the code is still worked on."""
    edits = run_git(root, "-c", "core.fsmonitor=false", "ls-files", "--others", "--", *files)
    last, of_code = _last_commit(root, files), _last_commit(root, ["*.py"])
    is_active = max(last, of_code) > (date.today() - _ACTIVE).isoformat()
    return "" if is_active or edits.stdout else last


def _last_commit(root: Path, paths: Sequence[str]) -> str:
    said = run_git(root, "log", "-1", "--no-show-signature", "--format=%cd", "--date=short", "--", *paths)
    return said.stdout.strip() if re.fullmatch(r"\d{4}-\d\d-\d\d\n", said.stdout) else ""
