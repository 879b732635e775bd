"""`diff` hides nothing, and `check` believes the files and not the header."""

from dataclasses import replace
from pathlib import Path

import pytest

import dsenv
from tests.support.commands import ROOT, SAMPLES, cli, cli_json, write

pytestmark = pytest.mark.journey


def file_of(lock, name):
    return next(file for file in (*lock.pypi, *lock.conda) if file.name == name)


def with_file(lock, name, **changes):
    def changed(files):
        return tuple(replace(file, **changes) if file.name == name else file for file in files)

    return replace(lock, pypi=changed(lock.pypi), conda=changed(lock.conda))


def with_stack(lock, **changes):
    return replace(lock, stack=replace(lock.stack, **changes))


def without(lock, name):
    return replace(lock, pypi=tuple(file for file in lock.pypi if file.name != name))


def test_diff_shows_a_tool_under_one_of_two_recipes_the_way_of_building_and_an_ops_builder(solve):
    lock = solve("only-sdist")
    first, second = lock.recipes
    swapped = replace(first, tools=(replace(first.tools[0], file="tinybuild-6.6-py3-none-any.whl"),))
    dsenv.write_lock(lock, "old.lock")
    for new, shown in (
        (replace(lock, recipes=(swapped, second)), "tinybuild for deepspeed"),
        (replace(lock, recipes=(first, replace(second, with_environment=True))), "only-sdist: with_environment"),
        (with_stack(lock, ops={**lock.stack.ops, "cpu_adam": "OtherBuilder"}), "cpu_adam is now built by OtherBuilder"),
    ):
        dsenv.write_lock(new, "new.lock")
        assert shown in cli("diff", "old.lock", "new.lock").stdout


def test_a_locks_words_cannot_forge_or_hide_a_line_of_the_diff():
    old = dsenv.read_lock(SAMPLES / "format-2.lock")
    dsenv.write_lock(
        replace(old, request=replace(old.request, requirements=["a\nNo changes.\x1b[2K\u202e"])), "new.lock"
    )
    assert "a\\nNo changes.\\x1b[2K\\u202e" in cli("diff", SAMPLES / "format-2.lock", "new.lock").stdout


EDITS = {
    "PyPI's file of that release is": lambda lock: with_stack(
        lock, torch=lock.stack.torch.partition("+")[0] + "+cu126"
    ),
    "is not for Python": lambda lock: with_file(lock, "plain", file="plain-2.0-cp38-cp38-manylinux2014_x86_64.whl"),
    "aarch64.whl is not for": lambda lock: with_file(
        lock, "plain", file="plain-2.0-py3-none-manylinux2014_aarch64.whl"
    ),
    "needs 2.34": lambda lock: with_file(lock, "plain", file="plain-2.0-py3-none-manylinux_2_34_x86_64.whl"),
    "and has cuda-nvcc-tools-11.0": lambda lock: replace(
        lock, conda=(*lock.conda, replace(file_of(lock, "gxx"), file="cuda-nvcc-tools-11.0-0.conda"))
    ),
    "no recorded build": lambda lock: with_stack(lock, evidence="built"),
    "deepspeed needs tqdm, which is not locked": lambda lock: without(lock, "tqdm"),
    "stranger 1.0 is locked, and nothing asks for it": lambda lock: replace(
        lock, pypi=(*lock.pypi, replace(file_of(lock, "tqdm"), file="stranger-1.0-py3-none-any.whl"))
    ),
    "stranger is marked as asked for": lambda lock: replace(
        lock, pypi=(*lock.pypi, replace(file_of(lock, "plain"), file="stranger-1.0-py3-none-any.whl"))
    ),
    "the table has no DeepSpeed 0.99.0": lambda lock: with_stack(
        with_file(lock, "deepspeed", file="deepspeed-0.99.0.tar.gz"), deepspeed="0.99.0"
    ),
}


def test_check_objects_to_each_edit(solve):
    lock = solve("plain", "torch==2.5.1", gxx="10")
    assert dsenv.check(lock) == []
    missed = []
    for said, edit in EDITS.items():
        dsenv.write_lock(edit(lock), "env.lock")
        missed += [said] if said not in str(dsenv.check("env.lock")) else []
    assert missed == []


@pytest.mark.parametrize("path", [*ROOT.glob("envs/*.lock"), *SAMPLES.glob("*.lock")], ids=lambda path: path.name)
def test_the_locks_of_every_format_pass(path):
    assert [problem for problem in dsenv.check(path) if problem.code != "stale"] == []


@pytest.mark.parametrize("lock_format", [1, 2])
def test_online_finds_what_a_careful_forger_hides(solve, lock_format):
    lock = replace(solve("other[more]"), format=lock_format)
    assert dsenv.check(lock, online=True) == []
    other = file_of(lock, "other")
    forged = with_file(without(lock, "plain"), "other", links=replace(other.links, needs=()))
    assert dsenv.check(forged) == []
    assert [one.code for one in dsenv.check(forged, online=True) if "plain" in one.message] == ["unconfirmed"]


def test_online_objects_to_pypis_namesake_of_a_private_package(solve, mirror):
    lock, site = solve("in-house"), dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    swapped = replace(lock, request=replace(lock.request, indexes=["corp"]))
    assert "in-house comes from pypi, although" in str(dsenv.check(swapped, online=True, site=site))


def test_online_asks_no_index_that_the_change_under_review_names_as_pypi(solve, mirror, serve, monkeypatch):
    stranger = serve()
    write("requirements.txt", f"--index-url {stranger.url}/pypi/simple\nplain\n")
    dsenv.write_lock(solve(files=["requirements.txt"]), "env.lock")
    write("uv.toml", f'index-url = "{stranger.url}/pypi/simple"\n')
    monkeypatch.delenv("DSENV_INDEX_URL")
    write(Path.home() / ".config/uv/uv.toml", f'index-url = "{mirror.url}/pypi/simple"\n')
    stranger.log.clear()
    assert cli_json("check", "--online") == {"ok": True, "problems": [], "faults": []} and not stranger.log


def test_a_forged_extra_brings_no_package_in(solve):
    dsenv.write_lock(solve("other[more]"), "env.lock")
    assert dsenv.check("env.lock") == []
    lock, plain = dsenv.read_lock("env.lock"), solve("other")
    dsenv.write_lock(replace(plain, pypi=lock.pypi), "env.lock")
    assert [problem.message for problem in dsenv.check("env.lock")] == [
        "the extras in the `asked` of other are not those that the inputs name"
    ]


def test_online_holds_the_files_to_the_last_day(solve):
    old, new = solve("plain", exclude_newer="2024-06-01", python="3.10"), solve("plain")
    pypi = [next(one for one in new.pypi if one.name == "plain") if file.name == "plain" else file for file in old.pypi]
    dsenv.write_lock(replace(old, pypi=tuple(pypi)), "env.lock")
    assert "plain-2.0-py3-none-any.whl is from 2024-09-01" in cli("check", "--online", status=1).stdout


def test_a_marker_that_cannot_be_evaluated(solve):
    with pytest.raises(dsenv.InputError, match="cannot be evaluated"):
        solve("tool; os_name~='nt'")
