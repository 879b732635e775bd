"""What the container recipes say, what an export writes beside them, and `create` in two layers."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from uv import find_uv_bin

import dsenv
from tests.support.commands import cli, commit_all, files_with, run, write
from tests.support.packages import Index, source_tree

SECRET = "Dummy7Secret9x4Qz"
WHEEL = f"dsenv-{version('dsenv')}-py3-none-any.whl"


@pytest.fixture
def project(solve):
    """A project that is its own package, with a library, a local wheel, a config, and what must stay out of an image."""
    for name, text in source_tree("mine", "1.0", ["plain"]).items():
        write(name, text)
    for name, text in source_tree("helper", "1.0").items():
        write(f"libs/helper/{name}", text)
    for name in (".env", "mine/.env", ".venv/lib/x", "runs/pyvenv.cfg", "old.sif"):
        write(name, SECRET)
    write(".gitignore", "runs\n")
    write("configs/ds.json", '{"train_batch_size": 2}')
    commit_all()
    Index(Path("../pages"), Path("wheels"), "").wheel("found", "1.0")
    lock = solve("./libs/helper", "found", find_links=["wheels"], ds_configs=["configs/ds.json"], editables=["."])
    dsenv.write_lock(lock, "env.lock")


def sources(recipe):
    text = Path(recipe).read_text()
    return " ".join(re.findall(r"(?m)^COPY (?!--from)(.+) \S+$", text)).split() or re.findall(
        r"(?m)^    (\S+) /opt/project\S*$", text
    )


@pytest.mark.parametrize("kind", ["dockerfile", "apptainer"])
def test_a_recipe_needs_only_what_the_export_wrote(kind, project, tmp_path):
    recipe = tmp_path / "elsewhere/recipe"
    recipe.parent.mkdir()
    for _ in range(2):
        cli("export", "-f", kind, "-o", recipe)
    names = {name.removeprefix("recipe.files/") for name in sources(recipe) if (recipe.parent / name).exists()}
    assert len(names) == len(sources(recipe))
    assert names == {WHEEL, "env.lock", "code", "wheels/found-1.0-py3-none-any.whl"}
    for name in ("mine/__init__.py", "libs/helper/pyproject.toml", "configs/ds.json", "pyproject.toml"):
        assert (recipe.parent / "recipe.files/code" / name).exists()
    assert files_with(SECRET, recipe.parent) == [] and "DSENV_FIND_LINKS" in recipe.read_text()


def test_beside_the_lock_only_the_wheel_is_written_and_the_code_comes_last(project):
    before = set(os.listdir())
    cli("export", "-f", "dockerfile", "-o", "Dockerfile")
    text, wheel = Path("Dockerfile").read_text(), Path(WHEEL).read_bytes()
    assert set(os.listdir()) - before == {"Dockerfile", WHEEL}
    assert not {".env", ".venv", "runs", "old.sif"} & set(sources("Dockerfile"))
    assert text.index("--layer packages") < text.index("COPY --from=code") < text.index("--layer code")
    cli("export", "-f", "dockerfile", "-o", "Dockerfile")
    assert (Path("Dockerfile").read_text(), Path(WHEEL).read_bytes()) == (text, wheel)


def test_the_wheel_is_a_whole_dsenv(solve, tmp_path):
    dsenv.export(solve(), "dockerfile", output="Dockerfile")
    run(
        find_uv_bin(),
        "pip",
        "install",
        "--no-deps",
        "-p",
        sys.executable,
        "--target",
        "site",
        f"Dockerfile.files/{WHEEL}",
    )
    code = "import dsenv; print(dsenv.__file__, dsenv.plan(dsenv.target('a100')).stack.evidence)"
    assert run(sys.executable, "-c", code, env={"PYTHONPATH": "site"}).stdout.endswith("site/dsenv/__init__.py built\n")
    assert Path("site/bin/dsenv").exists()


def test_a_folder_of_the_users_is_not_replaced(solve):
    write("Dockerfile.files/thesis.tex", "years")
    with pytest.raises(dsenv.InputError, match="dsenv did not write it"):
        dsenv.export(solve(), "dockerfile", output="Dockerfile")
    assert os.listdir("Dockerfile.files") == ["thesis.tex"] and not Path("Dockerfile").exists()


def test_addresses_are_written_down_unless_they_have_a_secret(solve, serve, mirror, monkeypatch):
    private = serve(password=SECRET)
    monkeypatch.setenv("UV_INDEX", f"team={private.url.replace('://', f'://user:{SECRET}@')}/private/simple")
    dsenv.write_lock(solve("only-here"), "env.lock")
    result = cli("export", "-f", "dockerfile")
    assert f'ARG DSENV_CHANNEL_ALIAS="{mirror.url}/conda"' in result.stdout and SECRET not in result.stdout
    assert "Give the build UV_INDEX as a secret" in result.stderr and "With -o FILE" in result.stderr


def test_an_input_with_a_password_is_not_copied(project, solve, serve):
    address = serve(password=SECRET).url.replace("://", f"://user:{SECRET}@")
    write("requirements.txt", f"--extra-index-url {address}/private/simple\n-e .\n")
    commit_all()
    dsenv.write_lock(solve(files=["requirements.txt"]), "env.lock")
    said = cli("export", "-f", "dockerfile", "-o", "Dockerfile", status=1).stderr
    assert "requirements.txt has a password or a token" in said and SECRET not in said


@pytest.mark.parametrize(
    ("image", "header"),
    [
        ("debian:12", "Bootstrap: docker\nFrom: debian:12"),
        ("docker://example.org/a/b:1", "Bootstrap: docker\nFrom: example.org/a/b:1"),
        ("base.sif", "Bootstrap: localimage\nFrom: base.sif"),
        ("oci-archive:base.tar", "Bootstrap: oci-archive\nFrom: base.tar"),
    ],
)
def test_the_base_image(image, header):
    text = dsenv.export(Path(__file__).parents[2] / "envs/h100-580.lock", "apptainer", base_image=image)
    assert header in text
    post = text.partition("%post")[2].partition("%environment")[0]
    subprocess.run(["sh", "-n"], input=post, text=True, check=True)


@pytest.mark.parametrize(("kind", "image"), [("dockerfile", "a\nRUN id"), ("apptainer", "$(id)"), ("pylock", "debian")])
def test_a_base_image_that_is_none(kind, image):
    with pytest.raises(dsenv.InputError, match="image"):
        dsenv.export(Path(__file__).parents[2] / "envs/h100-580.lock", kind, base_image=image)


def test_two_layers_give_what_one_create_gives_in_one_generation(solve):
    for name, text in source_tree("helper", "1.0", ["plain"]).items():
        write(f"helper/{name}", text)
    dsenv.write_lock(solve("./helper"), "env.lock")
    os.rename("helper", "away")
    assert "is not a dsenv environment" in cli("create", "--no-smoke", "--layer", "code", status=2).stderr
    cli("create", "--no-smoke", "--layer", "packages")
    run(".dsenv/bin/python", "-I", "-c", "import helper", status=1)
    os.rename("away", "helper")
    shutil.rmtree(os.environ["DSENV_CACHE_DIR"])
    cli("create", "--no-smoke", "--layer", "code")
    run(".dsenv/bin/python", "-I", "-c", "import helper, plain; print(helper.__version__)")
    assert sorted(os.listdir(".dsenv/.generations")) == ["00001", "current"]
    assert Path(".dsenv/dsenv/env.lock").read_text() == Path("env.lock").read_text()
    for layer in ("packages", "code"):
        assert "--layer" in cli("create", "--no-smoke", "--layer", layer, status=2).stderr


def test_a_recipe_that_goes_to_a_stream_has_no_files_beside_it(project):
    result = cli("export", "-f", "dockerfile", "-o", "/dev/stdout")
    assert "FROM " in result.stdout and "With -o FILE" in result.stderr and not Path("/dev/stdout.files").exists()


def test_a_hidden_folder_that_the_lock_needs_goes_into_the_image_without_its_hidden_files(solve):
    for name, text in (source_tree("helper", "1.0") | {".env": SECRET}).items():
        write(f".vendor/{name}", text)
    dsenv.write_lock(solve("./.vendor"), "env.lock")
    assert "--include .vendor" in cli("export", "-f", "dockerfile", status=1).stderr
    cli("export", "-f", "dockerfile", "-o", "Dockerfile", "--include", ".vendor")
    assert ".vendor/pyproject.toml" in sources("Dockerfile") and ".env" not in Path("Dockerfile").read_text()
