"""Ways of writing that other tools take."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement

import dsenv
from dsenv.fetch.urls import without_credentials
from dsenv.lock.read import parse_lock
from dsenv.project.inputs import read_inputs
from tests.support.commands import SAMPLES, cli, write


def read(name, text, platform="linux-64", **options):
    write(name, text)
    return read_inputs(dsenv.Request(files=[name], **options), Path.cwd(), platform)


def test_an_exports_faiss_gets_its_name_on_pypi():
    for build, name in (("py39h1_0_cpu", "faiss-cpu"), ("py39cuda112h1_0_cuda", "faiss-gpu")):
        assert read("list.txt", f"faiss=1.7.2={build}\n").request.requirements == (f"{name}==1.7.2",)


def test_a_refusal_names_the_line(mirror):
    write("list.txt", "plain=1.0=py_0\nonly-conda=1.7=py_0\n")
    said = cli("plan", "--gpu", "a100", "-r", "list.txt", status=1).stderr
    assert "list.txt:2 has only-conda==1.7" in said and "pass --conda only-conda" in said and "list.txt:1" not in said


def test_no_extra_is_urged_once_deepspeed_has_its_pin():
    text = '[project]\nname = "a"\n[project.optional-dependencies]\nds = ["deepspeed>=0.9"]\ndev = ["deepspeed>=0.9"]'
    assert read("pyproject.toml", text, extras=["ds"]).warnings == ()
    assert len(read("pyproject.toml", text).warnings) == 2


@pytest.mark.parametrize(("platform", "wanted"), [("linux-64", "b d e f"), ("linux-aarch64", "b c e f")])
def test_selectors(platform, wanted):
    lines = ["a  # [win]", "b # [not win]", "c # [linux and not x86_64]", "d # fast [linux64]", "e # see [paper]"]
    lines += ["sel(unix): f", "sel(osx): g"]
    text = "dependencies:\n" + "".join(f"  - {line}\n" for line in lines)
    assert read("environment.yml", text, platform).request.conda == tuple(wanted.split())


@pytest.mark.parametrize(
    ("written", "allowed", "refused"),
    [
        ("^1.2 || ^2.0", "1.2 1.9 2.5", "1.1 3.0"),
        ("^1.2 || ^3.1", "1.2 1.9 3.1 3.9", "1.1 2.0 2.9 3.0.5 4.0"),
        ("~1.2 | 1.5.*", "1.2.3 1.5.9", "1.3 1.4.1 1.6"),
        ("<1 || >=2", "0.1 2 99", "1.0 1.9"),
    ],
)
def test_poetrys_alternatives(written, allowed, refused):
    [text] = read("pyproject.toml", f'[tool.poetry.dependencies]\nplain = "{written}"').request.requirements
    assert list(Requirement(text).specifier.filter(f"{refused} {allowed}".split())) == allowed.split()


def test_an_ssh_account_stays_and_a_password_goes():
    for written in ("alice@", "alice:secret@", "alice:se@cret@"):
        assert without_credentials(f"git+ssh://{written}example.org/a.git@v1") == "git+ssh://alice@example.org/a.git@v1"
    assert without_credentials("https://token@example.org/a.git") == "https://example.org/a.git"
    text = (SAMPLES / "format-1.lock").read_text().replace("https://example.org/peft", "ssh://alice@example.org/peft")
    assert parse_lock(text).direct[0].git == "ssh://alice@example.org/peft.git"


def test_a_cycle_of_groups_is_refused():
    text = '[dependency-groups]\na = [{include-group = "b"}]\nb = [{include-group = "a"}]'
    with pytest.raises(dsenv.InputError, match=r"(?i)cycl"):
        read("pyproject.toml", text, groups=["a"])


def test_a_coding_line_is_believed():
    write("依赖.txt", "plain\n")
    Path("all.txt").write_bytes("# -*- coding: gbk -*-\n-r 依赖.txt\n".encode("gbk"))
    assert read_inputs(dsenv.Request(files=["all.txt"]), Path.cwd(), "linux-64").request.requirements == ("plain",)
