"""--override, and uv's override-dependencies."""

import pytest

import dsenv
from dsenv.lock.model import locked_versions
from tests.support.commands import cli, write
from tests.support.registry import PYTHON


def test_it_replaces_what_a_package_declares(solve):
    lock = solve("old-web", overrides=["pydantic>=2"])
    [web] = [file for file in lock.pypi if file.name == "old-web"]
    assert locked_versions(lock)["pydantic"] == "2.9.0" and web.links.needs == ("pydantic>=2",)


def test_it_installs_nothing_by_itself(solve):
    assert "plain" not in locked_versions(solve(overrides=["plain==1.0"]))


def test_one_for_torch_decides_the_stack(solve):
    versions = locked_versions(solve("engine==1.0", overrides=["torch==2.8.*"]))
    assert versions["torch"].startswith("2.8.0")


@pytest.mark.skipif(PYTHON > "3.13", reason="torch 2.7 has no wheel for this Python")
def test_torch_keeps_its_index(solve):
    lock = solve("engine==1.0", overrides=["torch==2.7.1+cu118"])
    assert [file.index for file in lock.pypi if file.name == "torch"] == ["pytorch/cu118"]


def test_uvs_outranks_the_projects_own_pin_and_check_agrees(solve):
    text = """[project]\nname = "me"\ndependencies = ["plain==2.0", "other"]
[tool.uv]\noverride-dependencies = ["plain<2", "other==9; sys_platform == 'win32'"]"""
    write("pyproject.toml", text)
    lock = solve(files=["pyproject.toml"])
    dsenv.write_lock(lock, "env.lock")
    assert locked_versions(lock)["plain"] == "1.0" and dsenv.check() == []
    assert "plain==2.0 gives way to the override plain<2" in cli("solve", "-o", "env.lock").stderr
    assert "your override is plain<2 (pyproject.toml:5)" in cli("why", "plain").stdout
    write("pyproject.toml", text.replace("plain<2", "plain<3"))
    assert [problem.code for problem in dsenv.check()] == ["stale"]


def test_a_private_package_stays_on_its_index(mirror):
    request = dsenv.Request(requirements=["in-house"], pinned_indexes=["in-house=corp"], overrides=["in-house>=1"])
    site = dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    lock = dsenv.solve(dsenv.target("a100"), request, site=site)
    assert [(file.index, file.version) for file in lock.pypi if file.name == "in-house"] == [("corp", "1.0")]
