"""Imports flow one way."""

import graphlib
import re
from collections import defaultdict

from dsenv.util.files import PACKAGE


def test_no_two_folders_depend_on_each_other():
    imports = defaultdict(set)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        folder = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imports[folder] |= set(re.findall(r"(?m)^ *from dsenv(?:\.| import )(\w+)", path.read_text())) - {folder}
    assert "stack" in imports["resolve"] and not imports["runtime"]
    assert not imports["stack"] & {"sources", "process", "files", "cache"}  # the solver is pure
    graphlib.TopologicalSorter(imports).prepare()
