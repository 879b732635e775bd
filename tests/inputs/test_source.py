"""Reading a project's folder, its code and its notes. Nothing here needs a registry."""

import os
import time
from pathlib import Path

import pytest

import dsenv
from dsenv.inputs.source.code import read_code
from dsenv.inputs.source.discover import discover
from dsenv.inputs.source.notes import read_notes
from dsenv.model.project import ProjectFacts
from tests.support.commands import GIT, run, write

ZERO_2 = '{"zero_optimization": {"stage": 2}}'
TRAINS = "import torch\nif __name__ == '__main__':\n    loss.backward()\n"


def project(files):
    for name, text in files.items():
        write(name, text)


def needed(*entries):
    return ProjectFacts(read_code(Path.cwd(), entries).uses).needed


def found(*entries):
    return discover(Path.cwd(), entries, ["torch", "rich"]).request


class TestCode:
    def test_needed_imports_are_told_from_guarded_ones(self):
        helper = "import deep\nif __name__ == '__main__':\n    import of_its_own_run\ndef f():\n    import later\n"
        script = """import first, second.part as part
from third import name
try:
    import tried
except ImportError:
    import fallback
if TYPE_CHECKING:
    import typed
if args.wandb:
    import optional
class A:
    import in_class
def main():
    import in_main
def other():
    import in_function, rarely
if __name__ == "__main__":
    import helper
"""
        project({"train.py": script, "helper.py": helper, "rarely.py": "import behind_a_guard"})
        assert needed("train.py") == {
            "first": "train.py:1",
            "second": "train.py:1",
            "third": "train.py:2",
            "in_class": "train.py:12",
            "in_main": "train.py:14",
            "deep": "helper.py:1",
        }
        assert {"tried", "later", "behind_a_guard"} <= read_code(Path.cwd(), ["train.py"]).scripts[0].modules

    def test_own_modules_are_followed_as_python_finds_them(self):
        project(
            {
                "run/train.py": "import sys\nsys.path.append('../lib')\nimport extra, datasets\nfrom pkg.a import b",
                "run/datasets/README.md": "a folder of data is no module",
                "lib/extra.py": "import of_extra",
                "pkg/__init__.py": "import of_init",
                "pkg/a/b.py": "from .. import c\nfrom . import d",
                "pkg/a/d.py": "import of_d",
                "pkg/c.py": "import of_c",
                "pkg/unused.py": "import never",
            }
        )
        write(".git/config", "")
        assert needed("run/train.py").keys() == {"sys", "datasets", "of_extra", "of_init", "of_c", "of_d"}

    @pytest.mark.parametrize("value", ["lib/own", '"$(pwd)/lib/own:$PYTHONPATH"', "${PYTHONPATH}:../lib/own"])
    def test_a_launch_script_puts_a_folder_on_the_path(self, value):
        launch = f"export PYTHONPATH={value}\ndeepspeed train.py"
        project({"train.py": "import evaluate", "lib/own/evaluate.py": "import deep", "scripts/run.sh": launch})
        assert needed("train.py").keys() == {"deep"}
        assert read_code(Path.cwd(), ["train.py"]).scripts[0].roots == (Path("lib/own").resolve(),)

    def test_a_lock_may_lie_outside_the_current_project(self, tmp_path_factory):
        project({"train.py": "import helper", "helper.py": "import deep"})
        code = read_code(tmp_path_factory.mktemp("locks"), [os.path.abspath("train.py")])
        assert code.scripts[0].needed == {"deep"}

    def test_a_guarded_import_puts_no_folder_on_the_path(self):
        project({".git/config": "", "pkg/__init__.py": "", "pkg/ray/__init__.py": ""})
        write("pkg/cli/go.py", "import pkg\ndef f():\n    import ray")
        [script] = read_code(Path.cwd(), ["pkg/cli/go.py"]).scripts
        assert script.roots == (Path.cwd(),) and script.modules == {"ray"}

    def test_a_lazy_package_is_followed_to_the_name_that_is_asked_for(self):
        lazy = "if TYPE_CHECKING:\n    from .train import start\n    from .serve import serve"
        project({"go.py": "from pkg import start", "pkg/__init__.py": lazy})
        project({"pkg/train.py": "import for_training", "pkg/serve.py": "import for_serving"})
        assert needed("go.py").keys() == {"for_training"}

    def test_names_and_arguments_count_unless_they_are_guarded_or_rebound(self):
        script = """import lib as l
from lib import Trainer, Shadowed
class Mine(Trainer):
    def __init__(self):
        super().__init__(seed=1)
def f(Shadowed):
    Shadowed(no=1)
    l.sub.run(fast=True, **more)
    if l.__version__ > "2":
        l.new_way()
    try:
        l.tried()
    except AttributeError:
        pass
"""
        write("train.py", script)
        assert {str(placed.use) for placed in read_code(Path.cwd(), ["train.py"]).uses if not placed.is_import} == {
            "lib.Trainer(seed=)",
            "lib.sub.run(fast=)",
            "lib.sub.run",
        }

    @pytest.mark.parametrize("content", [b"print 'old'", b"\0\1", b"x = '\xff'", b"(" * 500])
    def test_a_file_that_does_not_parse_is_named_and_skipped(self, content):
        write("train.py", "import broken, fine")
        Path("broken.py").write_bytes(content)
        for _ in range(2):  # the second time from the cache
            code = read_code(Path.cwd(), ["train.py"])
            assert [placed.use.dotted for placed in code.uses] == ["fine"]
            assert [warning.partition(":")[0] for warning in code.warnings] == ["broken.py is skipped"]

    @pytest.mark.parametrize("content", [b"\xef\xbb\xbfimport a\r\n", b"# coding: latin-1\n# \xe9\nimport a"])
    def test_a_file_is_decoded_as_python_does_it(self, content):
        Path("train.py").write_bytes(content)
        assert needed("train.py").keys() == {"a"}

    def test_a_changed_file_is_read_again(self):
        for module in ("one", "two"):
            write("train.py", f"import {module}")
            assert needed("train.py").keys() == {module}

    @pytest.mark.parametrize(("entry", "said"), [("no.py", "not exist"), ("a.sh", "no Python"), ("../x.py", "outside")])
    def test_a_bad_entry_is_refused(self, entry, said):
        project({"a.sh": "", "../x.py": ""})
        with pytest.raises(dsenv.InputError, match=said):
            needed(entry)


class TestNotes:
    def test_install_lines_are_read(self):
        readme = """Run `pip install inline==1` first.
```bash
conda create -n env python=3.10 -y && conda activate env
conda install pytorch=2.1 pytorch-cuda=11.8 -c pytorch
# pip install commented==1
$ python -m pip install -r requirements.txt "ranged>=1,<2" \\
    local==2+cu118 --index-url https://example.org/simple -e . git+https://example.org/a.git plain  # why
pip install inline==2 it's
```"""
        write("README.md", readme)
        notes = {note.requirement: note.place for note in read_notes(Path.cwd(), ["README.md", "gone.md"])}
        assert list(notes) == [
            *("inline==1", "python==3.10.*", "torch==2.1.*", "pytorch-cuda==11.8.*"),
            *("ranged<2,>=1", "local==2", "plain"),
        ]
        assert notes["local==2"] == "README.md:6"

    def test_a_file_that_is_no_list_gives_only_its_install_lines(self):
        project({"token.txt": "secret\n", "Dockerfile": "FROM python:3.9-slim", "requirements-more.txt": "a==1"})
        notes = read_notes(Path.cwd(), ["token.txt", "Dockerfile", "requirements-more.txt"])
        assert [note.requirement for note in notes] == ["python==3.9.*", "a==1"]
        with pytest.raises(dsenv.InputError, match="outside"):
            read_notes(Path.cwd(), ["../home/README.md"])


class TestDiscovery:
    def test_a_folder_that_is_no_project_gives_nothing(self):
        project({"notes.txt": "", "other/.git/config": "", "other/train.py": TRAINS})
        assert found() == dsenv.Request()

    def test_the_launched_script_and_its_config_are_taken(self):
        project(
            {
                "requirements.txt": "torch",
                "scripts/go.sh": "cd src\ndeepspeed --num_gpus 8 \\\n  main.py --deepspeed ${HERE}/configs/b.json",
                "src/main.py": "import torch",
                "src/configs/a.json": ZERO_2,
                "src/configs/b.json": ZERO_2,
                "tests/test_train.py": TRAINS,
                "chat.py": "import gradio",
            }
        )
        request = found()
        assert (request.files, request.entries) == (("requirements.txt",), ("src/main.py",))
        assert request.ds_configs == ("src/configs/b.json",) and found("chat.py").entries == ("chat.py",)

    def test_a_further_script_is_taken_only_if_its_needs_are_known(self):
        project({"train.py": TRAINS, "train_more.py": TRAINS + "import rich", "train_odd.py": TRAINS + "import odd"})
        assert found().entries == ("train.py", "train_more.py")

    def test_deepspeeds_own_extra_or_file_is_taken(self):
        extras = "[project.optional-dependencies]\nall = ['deepspeed', 'b']\nds = ['deepspeed<1']\ndocs = ['c']"
        write("pyproject.toml", f"[project]\nname = 'p'\nversion = '1'\ndependencies = ['a']\n{extras}")
        assert found().extras == ("ds",)
        project({"pyproject.toml": "[project]\ndependencies = ['a']", "requirements/deepspeed.txt": "deepspeed<1"})
        assert found().files == ("pyproject.toml", "requirements/deepspeed.txt")

    @pytest.mark.parametrize("name", ["environment.yml", "env.yaml", "setup/requirements.txt", "requirement.txt"])
    def test_a_list_of_another_name_or_place_is_found(self, name):
        project({"train.py": TRAINS, name: "rich" if name.endswith("txt") else "dependencies:\n- pip:\n  - rich"})
        assert found().files == (name,)

    def test_the_project_is_installed_only_if_its_script_needs_that(self):
        setup = "from setuptools import setup\nsetup(name='p', install_requires=['a'])"
        project({".git/config": "", "sub/setup.py": setup, "sub/src/pkg/__init__.py": ""})
        write("sub/scripts/train.py", TRAINS)
        assert (found().files, found().editables) == (("sub/setup.py",), ())
        write("sub/scripts/train.py", TRAINS + "import pkg")
        assert found().editables == ("./sub",)

    def test_a_collection_lists_its_candidates(self):
        write(".git/config", "")
        for name in "abc":
            project({f"{name}/requirements.txt": name, f"{name}/train.py": TRAINS})
        with pytest.raises(dsenv.InputError, match="several projects") as refusal:
            found()
        assert "--entry b/train.py" in refusal.value.hint and found("b/train.py").files == ("b/requirements.txt",)

    def test_only_a_project_that_rests_has_a_day(self):
        def commit(**when):
            run(*GIT, "add", "-A")
            run(*GIT, "commit", "-m", "More", env=when)

        project({"requirements.txt": "torch", "train.py": TRAINS})
        run("git", "init")
        assert found().as_of == ""
        commit(GIT_COMMITTER_DATE="2023-04-15T12:00:00Z")
        write("README.md", "A later word does not count.")
        commit()
        assert found().as_of == "2023-04-15"
        write("model.py", "")
        commit()
        assert found().as_of == ""

    def test_too_large_a_folder_is_refused_quickly(self, monkeypatch):
        monkeypatch.setattr("dsenv.inputs.source.tree.MOST_PYTHON_FILES", 50)
        project({"train.py": TRAINS} | {f"lib/m{number}.py": "" for number in range(60)})
        start = time.monotonic()
        with pytest.raises(dsenv.InputError, match="over 50 Python files"):
            found()
        assert time.monotonic() - start < 2 and found("train.py").entries == ("train.py",)


MAIN = "\nif __name__ == '__main__':\n    "


@pytest.mark.parametrize(
    ("files", "modules"),
    [
        ({"run/train.py": f"def train():\n    import x\ndef other():\n    import y{MAIN}train()"}, {"x"}),
        ({"run/train.py": "from cli import main\nmain()", "run/cli.py": "def main():\n    import x"}, {"x"}),
        ({"run/train.py": "try:\n    import x\nexcept ImportError:\n    raise ImportError('install it')"}, {"x"}),
        ({"run/train.py": "try:\n    import x\nexcept KeyboardInterrupt:\n    pass"}, {"x"}),
        (
            {"run/train.py": "D = join(HERE, 'a', 'b')\nsys.path.insert(0, D)\nimport x", "run/a/b/x.py": "import y"},
            {"y"},
        ),
        ({"run/train.py": "sys.path = ['a'] + sys.path\nsite.addsitedir('b\\0')\nimport x", "a/x.py": ""}, set()),
        (
            {"run/train.py": "import evaluate\nevaluate.load('x')", "evaluate.py": "import json, y\njson.load(f)"},
            {"evaluate"},
        ),
        ({"run/train.py": "import evaluate\nevaluate.load('x')", "evaluate.py": "import y\ndef load(): ..."}, {"y"}),
    ],
)
def test_what_a_run_is_sure_to_import(files, modules):
    project(files)
    assert needed("run/train.py").keys() == modules


def test_a_relative_import_sets_how_deep_the_module_is():
    project({"a/b/train.py": "from ..u import x", "a/u.py": "", "__init__.py": ""})
    assert read_code(Path.cwd(), ["a/b/train.py"]).scripts[0].module == "a.b.train"


def test_odd_files_beside_the_project_change_nothing():
    launch = "accelerate launch --config_file z.yaml run_clm.py"
    project({"run_clm.py": "import lib", "data/build_train_set.py": "", "go.sh": launch, "tpl/train.py": ""})
    project({"tpl/pyproject.toml": "{{ name }}", "serve/requirements.txt": "vllm", "requirements_mps.txt": "a"})
    project({"requirements_cuda118.txt": "b", "../elsewhere": "pip install c==1"})
    Path("train.py").symlink_to("gone.py")
    Path("README.md").symlink_to("../elsewhere")
    assert (found().entries[0], found().files) == ("run_clm.py", ("requirements_cuda118.txt",))


def test_install_lines_as_people_write_them():
    lines = 'pip install "a >= 1"\nRun pip install b==2.\npip -q install c==3;pip install d | tee log\nThen pip install the rest.'
    write("README.md", lines)
    assert [noted.requirement for noted in read_notes(Path.cwd(), ["README.md"])] == ["a>=1", "b==2", "c==3", "d"]
