"""Ways of writing that other tools take."""

import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

import dsenv
from dsenv.fetch.urls import without_credentials
from dsenv.inputs.read import read_inputs
from dsenv.lock.format.read import parse_lock
from dsenv.lock.model import locked_versions
from tests.support.commands import SAMPLES, cli, run, write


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


def test_a_path_in_another_code_page_is_refused_with_that_cause():
    write("依赖.txt", "plain\n")
    Path("all.txt").write_bytes("# -*- coding: gbk -*-\n-r 依赖.txt\n".encode("gbk"))
    with pytest.raises(dsenv.InputError, match=r"all\.txt:2: Cannot read") as refusal:
        read_inputs(dsenv.Request(files=["all.txt"]), Path.cwd(), "linux-64")
    assert "as UTF-8" in refusal.value.hint


class TestSetupPy:
    @pytest.mark.parametrize(
        "source",
        [
            "setup(install_requires=['plain>=1', 'other'], extras_require={'ds': ['deepspeed'], 'x': compute()})",
            "A = ['plain>=1']\nA.append('other')\nE = {}\nE['ds'] = ('deepspeed',)\nsetuptools.setup(install_requires=A, extras_require=E)",
            "with open('base.txt') as f:\n    A = f.read().splitlines()\nsetup(install_requires=A + ['other'], extras_require=dict(ds='deepspeed'))",
            "def needs():\n    return open('base.txt').readlines()\nif __name__ == '__main__':\n"
            "    setup(**dict(name='me', install_requires=[*needs(), 'other'], extras_require={'ds': ['me[z]'], 'z': ['deepspeed']}))",
            "_deps = ['deepspeed', 'other', 'plain>=1', 'unused']\ndeps = {f(x): x for x in _deps}\ndef deps_list(*a): ...\n"
            "setup(install_requires=[deps['plain'], deps['other']], extras_require={'ds': deps_list('deepspeed')})",
        ],
    )
    def test_literals_are_followed(self, source):
        write("base.txt", "plain>=1\n")
        inputs = read("setup.py", f"raise SystemExit('it was run')\n{source}", extras=["ds"])
        assert inputs.request.requirements == ("plain>=1", "other", "deepspeed")

    @pytest.mark.parametrize(
        "line", ["if GPU: A.append('cupy')", "A = compute()", "for x in B: A += [x]", "A.remove('a')"]
    )
    def test_what_is_computed_is_refused_with_its_line(self, line):
        with pytest.raises(dsenv.InputError, match=r"setup.py:2: its requirements are computed"):
            read("setup.py", f"A = ['a']\n{line}\nsetup(install_requires=A)")


def test_setup_cfg():
    write("base.txt", "tool\n")
    text = """[options]\npython_requires = >=3.9\ninstall_requires =\n    plain>=1  # why\n    other; python_version > "3"
[options.extras_require]\nmy-dev = file: base.txt\nunused = x"""
    request = read("setup.cfg", text, extras=["my_dev"]).request
    assert request.requirements == ("plain>=1", 'other; python_version > "3"', "tool") and request.python == ">=3.9"


def test_a_lock_that_uv_wrote_keeps_its_versions(mirror, solve):
    project = """[project]\nname = "me"\nversion = "0"\nrequires-python = ">=3.10"\ndependencies = ["other[more]"]
[dependency-groups]\ndev = ["tool"]\n[tool.uv]\nconstraint-dependencies = ["plain<2"]"""
    write("pyproject.toml", project)
    run(find_uv_bin(), "lock", "-p", sys.executable, "--default-index", f"{mirror.url}/pypi/simple")
    versions = locked_versions(solve(files=["uv.lock"]))
    assert versions["plain"] == "1.0" and "tool" not in versions and "me" not in versions
    assert "tool" in locked_versions(solve(files=["uv.lock"], groups=["dev"]))


def test_the_start_of_an_option_will_do_as_in_pip():
    whole = read("a.txt", "--extra-index-url https://example.org/simple\nplain\n")
    assert read("b.txt", "--extra-index https://example.org/simple\nplain\n").request == whole.request
    with pytest.raises(dsenv.InputError, match="--no is not an option"):
        read("c.txt", "--no\n")


@pytest.mark.parametrize("given", [{"editables": ["."]}, {"requirements": ["mine[dev] @ ."]}, {"files": ["r.txt"]}])
def test_an_extra_that_no_file_has_goes_to_the_local_folder(given):
    write("r.txt", "-e .\n")
    extras = '[project.optional-dependencies]\ntrain = ["plain"]\ndev = ["other"]\n'
    write("pyproject.toml", f'[project]\nname = "mine"\nversion = "1"\n{extras}')
    [wanted] = read_inputs(dsenv.Request(**given, extras=["Train"]), Path.cwd(), "linux-64").request.wanted
    assert wanted.extras - {"dev"} == {"train"}
    with pytest.raises(dsenv.InputError, match="the extra 'trian'") as refusal:
        read_inputs(dsenv.Request(**given, extras=["trian"]), Path.cwd(), "linux-64")
    assert refusal.value.hint == "They have: dev, train."
