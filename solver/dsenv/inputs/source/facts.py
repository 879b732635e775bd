"""Read the code and the notes that a request names."""

from __future__ import annotations

from pathlib import Path

from dsenv.fetch.urls import local_path
from dsenv.inputs.source.code import read_code
from dsenv.inputs.source.notes import read_notes
from dsenv.model.project import ProjectFacts
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement


def read_project_facts(request: Request, base: Path) -> tuple[ProjectFacts, tuple[str, ...]]:
    """Return the facts, and a warning for each file that is skipped. The request's own files must be read in."""
    folders = filter(None, (local_path(parse_requirement(text).url or "") for text in request.editables))
    code = read_code(base, request.entries, folders)
    return ProjectFacts(code.uses, read_notes(base, request.notes)), code.warnings
