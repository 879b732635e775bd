"""What `add` and `remove` write into the user's files."""

from pathlib import Path

import pytest
import tomli

import dsenv
from dsenv.inputs.manifest import find_manifest
from dsenv.workspace.edit.editor import Editor
from dsenv.workspace.edit.project_lists import Section
from tests.support.commands import cli, write
from tests.support.packages import source_tree
from tests.workspace.conftest import PYPROJECT

MAIN = Section()


def edited(*steps):
    """Each step is the name of one of the editor's methods, with its arguments."""
    editor = Editor(Path("env.lock"), find_manifest(Path.cwd()), {}, "", ())
    for method, *arguments in steps:
        getattr(editor, method)(*arguments)
    with editor.drafts.saving():
        return editor


class TestPyproject:
    def test_adding_and_removing_leaves_every_byte(self, project):
        edited(("add", "Other[more]>=1", MAIN))
        assert project.read_text() == PYPROJECT.replace('"tool",\n', '"tool",\n    "Other[more]>=1",\n')
        edited(("remove", "other", MAIN))
        assert project.read_text() == PYPROJECT

    def test_a_new_range_takes_the_old_ones_place(self, project):
        edited(("add", "Plain>=2", MAIN), ("add", "tool", MAIN))
        edited(("add", "plain", MAIN))
        assert project.read_text() == PYPROJECT.replace("plain==1.0", "plain>=2")

    def test_a_group_is_made_and_chosen(self, project):
        editor = edited(("add", "other", Section(group="dev")), ("add", "tool", Section(group="Dev")))
        assert '[dependency-groups]\ndev = [\n    "other",\n    "tool",\n]' in project.read_text()
        assert editor.lists.requests[""].groups == ("dev",)
        with pytest.raises(dsenv.InputError) as raised:
            edited(("remove", "other", MAIN))
        assert raised.value.hint == "Run `dsenv remove --group dev other`."

    def test_conda_and_folders_go_to_the_manifest(self, project):
        for name, text in source_tree("lib", "1").items():
            write(f"libs/lib/{name}", text)
        editor = edited(("add_conda", "hmmer"), ("add_conda", "hmmer>=3"), ("add", "./libs/lib", MAIN))
        assert (editor.lists.requests[""].conda, editor.lists.requests[""].requirements) == (
            ("hmmer>=3",),
            ("./libs/lib",),
        )
        editor = edited(("remove_conda", "hmmer"), ("remove", "lib", MAIN))
        assert not editor.lists.requests[""].conda and not editor.lists.requests[""].requirements

    def test_dotted_keys_are_edited_rightly_or_not_at_all(self):
        text = 'project.name = "me"\nproject.dependencies = ["plain"]\ntool.dsenv.gpu = "none"\n'
        file = write("pyproject.toml", text)
        edited(("add", "other", MAIN), ("add_conda", "hmmer"))
        assert tomli.loads(file.read_text()) == {
            "project": {"name": "me", "dependencies": ["plain", "other"]},
            "tool": {"dsenv": {"gpu": "none", "conda": ["hmmer"]}},
        }
        file.write_text(text)
        assert "dotted keys" in cli("init", "--env", "other", "--gpu", "h100", status=2).stderr
        assert file.read_text() == text

    def test_a_package_leaves_poetrys_extras_too(self):
        text = '[tool.poetry.dependencies]\nplain = "*"\n[tool.poetry.extras]\nui = ["Plain"]\n[tool.dsenv]\n'
        file = write("pyproject.toml", text)
        edited(("remove", "plain", MAIN))
        assert "lain" not in file.read_text()

    def test_poetrys_table(self):
        file = write("pyproject.toml", '[tool.poetry.dependencies]\nplain = "^1"  # why\ntool = "*"\n\n[tool.dsenv]\n')
        edited(("add", "other[more]>=1", MAIN), ("remove", "Tool", MAIN), ("add", "plain==2.0", MAIN))
        assert 'plain = "==2.0"  # why\nother = {version = ">=1", extras = ["more"]}\n' in file.read_text()

    def test_dependencies_that_it_takes_from_a_file(self):
        text = '[project]\nname = "me"\ndynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies = {file = "in.txt"}\n[tool.dsenv]\n'
        file, listed = write("pyproject.toml", text), write("in.txt", "plain\n")
        edited(("add", "other", MAIN))
        assert (file.read_text(), listed.read_text()) == (text, "plain\nother\n")


class TestRequirementsFile:
    @pytest.fixture(autouse=True)
    def manifest(self):
        write("dsenv.toml", "")

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    @pytest.mark.parametrize("line_end", ["\n", "\r\n"])
    def test_it_stays_saved_as_it_was(self, encoding, line_end):
        def saved(text):
            return text.replace("\n", line_end).encode(encoding)

        Path("requirements.txt").write_bytes(saved("# café\nplain==1.0  # pinned\ntool"))
        edited(("add", "plain>=2", MAIN), ("add", "other", MAIN), ("remove", "tool", MAIN))
        assert Path("requirements.txt").read_bytes() == saved("# café\nplain>=2  # pinned\nother\n")

    def test_includes_hashes_and_markers(self):
        main = write("requirements.txt", "-r base.txt\n-c limits.txt\ntool[a]==1; os_name == 'posix'\n")
        base = write("base.txt", f"plain==1.0 \\\n    --hash=sha256:{'0' * 64}\n    # via me\nother\n")
        limits = write("limits.txt", "plain<3\n")
        edited(("remove", "plain", MAIN), ("add", "tool>=1", MAIN), ("add", "other<2", MAIN))
        assert main.read_text().endswith("tool[a]>=1; os_name == 'posix'\n")
        assert (base.read_text(), limits.read_text()) == ("other<2\n", "plain<3\n")

    def test_what_is_ambiguous_is_refused(self):
        file = write("requirements.txt", "plain==1.0; python_version < '3.9'\nplain>=2; python_version >= '3.9'\n")
        for texts in (["plain<3"], ["other==1", "other==2"]):
            with pytest.raises(dsenv.InputError, match=r"different markers|about one package"):
                edited(*(("add", text, MAIN) for text in texts))
        edited(("add", "plain<3; python_version>='3.9'", MAIN))
        assert file.read_text() == "plain==1.0; python_version < '3.9'\nplain<3; python_version >= '3.9'\n"

    def test_a_group_is_a_file_of_its_own(self):
        write("requirements.txt", "plain\n")
        editor = edited(("add", "tool", Section(group="dev")))
        assert Path("requirements-dev.txt").read_text() == "tool\n"
        assert editor.lists.requests[""].files == ("requirements.txt", "requirements-dev.txt")

    @pytest.mark.parametrize("text", ["a\n--index-url x", "--pre", "a # b", "a @ https://example.org/a\\", "a=1", ""])
    def test_what_is_no_requirement_is_not_written(self, text):
        file = write("requirements.txt", "plain\n")
        with pytest.raises(dsenv.InputError):
            edited(("add", text, MAIN))
        assert file.read_text() == "plain\n"

    def test_an_edit_by_the_user_meanwhile_is_not_lost(self):
        file = write("requirements.txt", "plain\n")
        editor = Editor(Path("env.lock"), find_manifest(Path.cwd()), {}, "", ())
        editor.add("other", MAIN)
        file.write_text("mine\n")
        with pytest.raises(dsenv.InputError, match="edited while"), editor.drafts.saving():
            pass
        assert file.read_text() == "mine\n"


def test_a_file_that_cannot_be_edited_is_named():
    write("dsenv.toml", "requirement = 'environment.yml'")
    write("environment.yml", "dependencies:\n  - pip:\n    - plain\n")
    assert edited(("add", "other", MAIN)).lists.requests[""].requirements == ("other",)
    with pytest.raises(dsenv.InputError) as raised:
        edited(("remove", "plain", MAIN))
    assert "environment.yml:3" in raised.value.hint
