"""After a change, only what it can affect is proven again."""

from pathlib import Path

import pytest

import dsenv
from dsenv.proof.checks.probe import CPU_ADAM_STEP
from tests.support.packages import Index

pytestmark = [pytest.mark.journey, pytest.mark.usefixtures("ops_pass")]
STACK = {CPU_ADAM_STEP, "import torch", "import deepspeed"}


def wheel(name, files):
    return f"./{Index(Path('pages'), Path('files'), '').wheel(name, '1.0', files=files)}"


def test_a_small_package_is_the_only_one_to_be_imported(solve):
    first = dsenv.create(solve("plain"))
    second = dsenv.create(solve("plain", "other"))
    assert second.passed and {*STACK, "import plain"} <= set(second.carried_over)
    assert "import other" not in second.carried_over and second.not_proven == first.not_proven
    assert "import other" in dsenv.create(solve("other")).carried_over


@pytest.mark.parametrize(
    "code",
    [
        "import importlib.util as u; found = u.find_spec('other')",
        "try: import other; found = True\nexcept ImportError: found = False",
        "import importlib.metadata as m; found = list(m.distributions(name='Other'))",
    ],
)
def test_a_package_that_looks_for_the_new_one_is_proven_again(solve, code):
    curious = wheel("curious", {"curious.py": f"{code}\nassert not found"})
    assert dsenv.create(solve(curious)).passed
    report = dsenv.create(solve(curious, "other"))
    assert report.kept_previous and [step.name for step in report.steps if step.status == "failed"] == [
        "import curious"
    ]


@pytest.mark.parametrize(("name", "keeps_ops"), [("tabulate", True), ("optree", False)])
def test_a_package_that_only_prints_has_just_the_imports_proven_again(solve, name, keeps_ops):
    dsenv.create(solve())
    proof = Path(".dsenv/dsenv/proof.json")  # the tiny torch looks for nothing
    proof.write_text(proof.read_text().replace('"looked_for": ["', f'"looked_for": ["{name}", "'))
    carried = dsenv.create(solve(wheel(name, {f"{name}.py": ""}))).carried_over
    assert "import torch" not in carried and (CPU_ADAM_STEP in carried) == keeps_ops


def test_a_package_that_leaned_on_a_removed_one_is_proven_again(solve):
    leaning = wheel("leaning", {"leaning.py": "__import__('pla' + 'in')"})
    assert dsenv.create(solve("plain", leaning)).passed
    assert dsenv.create(solve(leaning)).failed


@pytest.mark.parametrize(
    "files",
    [{"start.pth": "import os"}, {"new-1.0.dist-info/entry_points.txt": "[torch.backends]\nnew = new:load"}],
    ids=["pth", "plugin"],
)
def test_a_package_that_torch_would_load_has_torch_proven_again(solve, files):
    dsenv.create(solve())
    assert not STACK & set(dsenv.create(solve(wheel("new", {"new.py": "", **files}))).carried_over)


def test_nothing_is_carried_over_from_an_environment_that_was_not_proven(solve, create):
    create(solve("plain"))
    assert dsenv.create(solve("plain", "other")).carried_over == ()


def test_going_back_to_the_last_lock_repeats_its_proof(solve):
    first = solve("plain")
    dsenv.create(first)
    dsenv.create(solve("other"))
    assert dsenv.create(first).repeated and Path(".dsenv/.generations/current").readlink().name == "00001"
