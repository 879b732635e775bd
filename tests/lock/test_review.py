"""Solving again over a lock, `check` and `diff`."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import dsenv
from tests.support.commands import ROOT, SAMPLES, cli, cli_json, write
from tests.support.registry import PYTHON

LOCK = Path("env.lock")


def locked(name):
    return next(package.version for package in dsenv.read_lock(LOCK).python_packages if package.name == name)


@pytest.fixture
def project(mirror):
    """A lock whose `plain` and DeepSpeed are older than its requirements file now demands."""
    write("requirements.txt", "plain==1.0\ndeepspeed==0.19.7\n")
    cli("solve", "--gpu", "v100", "--driver", "550", "--python", PYTHON, "-r", "requirements.txt", "-o", LOCK)
    return write("requirements.txt", "plain\n")


def test_one_new_requirement_changes_a_few_lines(project):
    cli("solve", "-o", LOCK)
    before = LOCK.read_text()
    write(project, "plain\nother\n")
    assert "stale: other is asked for and not locked" in cli("check", status=1).stdout
    cli("solve", "-o", LOCK)
    added = set(LOCK.read_text().splitlines()) - set(before.splitlines())
    assert sorted(line.split(":")[0].strip() for line in added) == ["digest", "other-1.0-py3-none-any.whl"]
    assert (locked("plain"), locked("deepspeed")) == ("1.0", "0.19.7")
    cli("check")


def test_upgrades_move_only_what_they_name(project, table):
    cli("solve", "-o", LOCK, "--upgrade-package", "Plain")
    assert (locked("plain"), locked("deepspeed")) == ("2.0", "0.19.7")
    cli("solve", "-o", LOCK, "--upgrade")
    assert locked("deepspeed") == str(max(row.version for row in table.deepspeeds))
    assert str(dsenv.read_lock(LOCK).target.gpus[0]) == "V100 (7.0)"


def test_a_failed_solve_leaves_the_lock_as_it_was(project):
    before = LOCK.read_bytes()
    write(project, "no-such-package\n")
    cli("solve", "-o", LOCK, status=1)
    assert LOCK.read_bytes() == before and sorted(os.listdir()) == ["env.lock", "requirements.txt"]
    assert "not overwritten" in cli("solve", "--gpu", "v100", "-o", project, status=2).stderr


def test_a_merge_conflict_is_refused_by_check_and_mended_by_solve(project):
    LOCK.write_text(
        re.sub(
            r"(?m)^    plain-.*\n",
            lambda line: f"<<<<<<< ours\n{line[0]}=======\n{line[0].replace('1.0', '2.0')}>>>>>>> theirs\n",
            LOCK.read_text(),
        )
    )
    assert "merge conflict" in cli("check", status=2).stderr
    cli("solve", "-o", LOCK)
    assert locked("plain") == "1.0"


def test_inputs_that_are_replaced_are_named(project):
    said = cli("solve", "-o", LOCK, "other", "--replace-inputs").stderr
    assert ["-", "files", "requirements.txt"] in map(str.split, said.splitlines())


def test_check_is_offline_and_judges_a_target(project, mirror):
    assert "have changed since it was solved" in cli("check", status=1).stdout
    write(project, "# reordered\nDeepSpeed == 0.19.7\nplain==1.0\n")
    mirror.log.clear()
    assert cli_json("check", "--gpu", "7.0", "--driver", "580") == {"ok": True, "problems": [], "faults": []}
    assert "its ops are compiled for 7.0" in cli("check", "--gpu", "h100", status=1).stdout
    assert "needs driver 525.60.13" in cli("check", "--driver", "470", status=1).stdout
    assert not mirror.log


def test_check_applies_the_tables_rules_to_an_edited_lock(solve):
    lock = solve("torch==2.1.2", "deepspeed==0.12.6", python="3.10")
    files = tuple(
        replace(file, file=file.file.replace("numpy-1.25.0", "numpy-2.1.0").replace("torch-2.1.2", "torch-2.4.1"))
        for file in lock.pypi
    )
    dsenv.write_lock(replace(lock, pypi=files, stack=replace(lock.stack, torch="2.4.1+cu121")), LOCK)
    said = cli("check", status=1).stdout
    assert all(part in said for part in ("torch==2.1.2 is asked for", "elastic agent", "numpy 2.1.0 is locked"))


def test_the_pre_commit_hook_runs_check(solve):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    dsenv.write_lock(solve(), LOCK)
    assert "is whole" in cli(*hook["entry"].split()[1:]).stdout


def test_diff_leads_with_what_matters(solve):
    dsenv.write_lock(solve("plain==1.0", gpu=["v100", "h100"], driver="550"), "old.lock")
    dsenv.write_lock(solve("plain", "other", gpu="h100", driver="580"), "new.lock")
    text = cli("diff", "old.lock", "new.lock").stdout
    assert text.splitlines()[:2] == ["! now needs driver 580 (was 525.60.13)", "! drops V100 (7.0)"]
    assert re.search(r"~ +plain +1.0 -> 2.0", text) and re.search(r"\+ +other +1.0", text)
    assert text.index("stack:") < text.index("pypi:")
    assert "| plain | 1.0 | 2.0 |" in cli("diff", "old.lock", "new.lock", "--markdown").stdout
    assert cli_json("diff", "old.lock", "old.lock") == {"changed": False, "headlines": [], "sections": {}}


def test_diff_flags_a_swapped_hash_and_keeps_markdown_inert():
    old = dsenv.read_lock(SAMPLES / "format-1.lock")
    request = replace(old.request, requirements=["![x](https://example.org/t.png) | <img> @someone"])
    dsenv.write_lock(replace(old, request=request, pypi=(replace(old.pypi[0], sha256="0" * 64), *old.pypi[1:])), LOCK)
    text = cli("diff", SAMPLES / "format-1.lock", LOCK, "--markdown").stdout
    assert "has the same name and another hash" in text.splitlines()[0]
    assert not re.search(r"!\[|<img|@someone|https://", text)
