"""No part of a project is left out without a word."""

import shutil
from pathlib import Path

import pytest

import dsenv
from tests.safe.common import SECRET, TARGET, folder_package, locked, solve_here, version_in_use
from tests.support.commands import cli, commit_all, files_with, write
from tests.support.packages import BACKEND
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

TINYBUILD = '[build-system]\nrequires = ["tinybuild"]\nbuild-backend = "tinybuild"\n'


def project(folder, name, dependencies, more=""):
    own = f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {dependencies!r}\n'
    folder_package(folder, name, requires=dependencies, files={"pyproject.toml": TINYBUILD + own + more})


@pytest.mark.parametrize(("python", "is_locked"), [(PYTHON, True), (f"~{PYTHON}", True), ("3.7", False)])
def test_poetrys_python_means_a_whole_series(python, is_locked):
    write("pyproject.toml", f'[tool.poetry.dependencies]\nplain = {{ version = "*", python = "{python}" }}\n')
    solve_here("-r", "pyproject.toml")
    assert bool(locked("plain")) == is_locked


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = []\n', "requirements.txt": "plain\n"},
        {"environment.yml": "dependencies:\n  - pip\n  - pip:\n    - plain\n"},
    ],
)
def test_init_finds_the_file_that_has_the_requirements(files):
    for name, text in files.items():
        write(name, text)
    cli("init", *TARGET)
    cli("solve")
    assert locked("plain")


@pytest.mark.parametrize("asked", [("-r", "pyproject.toml"), ("-e", ".")])
def test_every_member_of_a_uv_workspace_is_installed(asked):
    sources = "[tool.uv.sources]\ncore = { workspace = true }\nplain = { workspace = true }\n"
    project(".", "top", ["core"], f'[tool.uv.workspace]\nmembers = ["packages/*"]\n{sources}')
    project("packages/core", "core", ["plain", "other"])
    project("packages/plain", "plain", [])
    solve_here(*asked)
    assert [locked(name).source for name in ("core", "plain")] == ["packages/core", "packages/plain"]
    cli("create", "--no-smoke")
    assert [version_in_use(name) for name in ("core", "plain", "other")] == ["1.0"] * 3 and dsenv.check() == []


def test_a_path_dependency_with_a_path_source_of_its_own():
    project(".", "top", ["core"], '[tool.uv.sources]\ncore = { path = "libs/core" }\n')
    project("libs/core", "core", ["plain"], '[tool.uv.sources]\nplain = { path = "../plain" }\n')
    project("libs/plain", "plain", [])
    solve_here("-r", "pyproject.toml")
    assert locked("plain").source == "libs/plain" and dsenv.check() == []


class TestBackends:
    """This backend needs `other` for an editable build, and says so only when it is asked."""

    ASKS = "def get_requires_for_build_editable(*_, **__): return ['other']\n"
    USES = "_build = build_editable\ndef build_editable(*given, **__):\n    import other\n    return _build(*given)\n"

    @pytest.fixture(autouse=True)
    def _project(self, pypi):
        pypi.wheel("asking", "1.0", files={"asking.py": BACKEND + self.ASKS + self.USES})
        project(".", "mine", [])
        write("pyproject.toml", Path("pyproject.toml").read_text().replace("tinybuild", "asking"))
        solve_here("-e", ".")

    def test_what_it_asks_for_is_locked(self):
        [recipe] = [recipe for recipe in dsenv.read_lock("env.lock").recipes if recipe.package == "mine"]
        assert [tool.name for tool in recipe.tools] == ["asking", "other"]
        cli("create", "--no-smoke")
        assert version_in_use("mine") == "1.0" and not version_in_use("other")

    @pytest.mark.parametrize("requires", ['["asking", "plain"]', '["asking>1"]', "[]"])
    def test_check_sees_other_build_requirements(self, requires):
        assert dsenv.check() == []
        write("pyproject.toml", Path("pyproject.toml").read_text().replace('["asking"]', requires))
        assert dsenv.check()


class TestImages:
    @pytest.fixture(autouse=True)
    def _project(self):
        project(".", "mine", [])
        write(".gitignore", "configs/secrets.yaml\n")
        write("configs/train.yaml", "pad_token: <pad>\n")
        write("configs/logged-in.yaml", f"api_key: {SECRET}\n")
        commit_all()
        write("configs/secrets.yaml", f"x: {SECRET}\n")
        write("uv.toml", f'[[index]]\nname = "corp"\nurl = "https://me:{SECRET}@example.org/simple"\nexplicit = true\n')
        write("notes.txt", "not tracked")
        solve_here("-e", ".")

    def test_a_recipe_beside_the_lock_names_only_tracked_files_without_credentials(self):
        cli("export", "-f", "dockerfile", "-o", "Dockerfile")
        copied = {
            word
            for line in Path("Dockerfile").read_text().splitlines()
            for word in line.split()[1:-1]
            if line.startswith("COPY")
        }
        assert "configs/train.yaml" in copied
        assert not copied & {".", "configs", "uv.toml", "notes.txt", "configs/secrets.yaml", "configs/logged-in.yaml"}

    @pytest.mark.parametrize("kind", ["dockerfile", "apptainer"])
    def test_copies_hold_no_credential_and_what_was_named(self, kind):
        Path("out").mkdir()
        cli("export", "-f", kind, "-o", "out/recipe")
        assert files_with(SECRET, "out") == [] and not files_with("not tracked", "out")
        cli("export", "-f", kind, "-o", "out/recipe", "--include", "notes.txt", "--include", "uv.toml")
        assert files_with(SECRET, "out") == [] and files_with("not tracked", "out")


HEX = "0f" * 20


@pytest.mark.parametrize(
    ("name", "text", "is_secret"),
    [
        ("train.sh", f"export WANDB_API_KEY={HEX}", True),
        ("train.py", f'os.environ["WANDB_API_KEY"] = "{HEX}"', True),
        ("run.json", f'{{"lr": 1, "api_key": "{HEX}"}}', True),
        ("run.yaml", f"wandb_key: {HEX}", True),
        ("run.ipynb", " " * (2 << 20) + "hf_" + "a" * 34, True),
        ("README.md", "Set http://user:password@proxy:8080", False),
        (
            "train.py",
            'api_key = os.environ["KEY"]; eos_token = "<|end_of_text_00001|>"; password = args.s3_password_file',
            False,
        ),
    ],
    ids=range(7),
)
def test_what_counts_as_a_credential(name, text, is_secret):
    project(".", "mine", [])
    write(name, text)
    commit_all()
    solve_here("-e", ".")
    assert (name not in dsenv.export("env.lock", "dockerfile")) == is_secret


def test_an_sdist_with_a_link_that_leads_out_is_no_crash():
    folder_package("packed", "packed")
    Path("packed/python").symlink_to("/usr/bin/python3")
    solve_here(shutil.make_archive("packed-1.0", "gztar", base_dir="packed"))
    assert "unsafe symbolic-link" in cli("create", "--no-smoke", status=1).stderr
