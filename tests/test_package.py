"""The package as it is shipped and imported."""

import pickle
import sys
import zipfile

import dsenv
from tests.support.commands import ROOT, cli_json, run


def test_plan_imports_nothing_heavy():
    code = "import sys, dsenv; dsenv.plan(dsenv.target('a100', driver='535')); print(*sys.modules)"
    assert not {"rattler", "requests", "rich", "torch"} & set(run(sys.executable, "-c", code).stdout.split())


def test_an_error_survives_a_process_pool():
    error = pickle.loads(pickle.dumps(dsenv.NoFitError("no-stack", "Nothing fits.", "Ask for less.")))
    assert (type(error), error.code, str(error), error.hint) == (
        dsenv.NoFitError,
        "no-stack",
        "Nothing fits.",
        "Ask for less.",
    )


def test_the_public_names_resolve():
    assert all(callable(getattr(dsenv, name)) for name in dsenv.__all__)


def test_the_wheel_carries_its_data_and_works_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).extractall(tmp_path / "site")
    code = "import dsenv.util.files as files; print(files.data_file('compat.toml'))"
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert run(sys.executable, "-c", code, env=env).stdout.strip() == str(tmp_path / "site/dsenv/data/compat.toml")
    assert cli_json("plan", "--gpu", "h100", env=env)["evidence"] == "built"
