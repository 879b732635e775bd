"""What the user says about integrity binds."""

import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest

from tests.safe.common import TARGET, folder_package, locked, solve_here
from tests.support.commands import cli, write
from tests.support.packages import sha256

pytestmark = pytest.mark.journey


def project(settings):
    write("pyproject.toml", f'[project]\nname = "p"\nversion = "1"\ndependencies = ["plain"]\n[tool.uv]\n{settings}\n')
    return "pyproject.toml"


@pytest.mark.parametrize("place", ["file", "tool.uv", "variables"])
def test_no_index_is_obeyed(place, ours, registries, mirror):
    for file in (registries[0] / "pypi/files").iterdir():
        if not file.name.startswith("plain-"):
            shutil.copy(file, "wheels")
    file = write("requirements.txt", "--no-index --find-links wheels\nplain\n" if place == "file" else "plain\n")
    if place == "tool.uv":
        file = project('no-index = true\nfind-links = ["wheels"]')
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels"} if place == "variables" else {}
    solve_here("-r", file, env=variables)
    assert locked("plain").sha256 == sha256(ours.plain) and not mirror.asked("/pypi/")


def test_another_file_than_the_hashed_one_is_refused(ours):
    write("requirements.txt", f"plain==1.0 --hash=sha256:{sha256(ours.plain)}\n")
    assert "not among your hashes" in solve_here("-r", "requirements.txt", status=1).stderr
    solve_here("-r", "requirements.txt", "--find-links", "wheels")
    assert locked("plain").sha256 == sha256(ours.plain)


def test_the_hashes_of_uvs_lock_bind(ours, mirror):
    project("")
    write(
        "uv.lock",
        f"""version = 1
[[package]]
name = "p"
version = "1"
source = {{ virtual = "." }}
dependencies = [{{ name = "plain" }}]
[[package]]
name = "plain"
version = "1.0"
source = {{ registry = "{mirror.url}/pypi/simple" }}
wheels = [{{ url = "{mirror.url}/pypi/files/{ours.plain.name}", hash = "sha256:{sha256(ours.plain)}" }}]
""",
    )
    assert "not among your hashes" in solve_here("-r", "uv.lock", status=1).stderr


def test_add_keeps_a_lines_options(start, registries):
    digest = sha256(registries[0] / "pypi/files/other-1.0-py3-none-any.whl")
    line = f"other==1.0 --config-settings a=b \\\n    --hash=sha256:{digest}\n"
    file = start(line)
    cli("add", "other[more]", "--no-sync")
    assert file.read_text() == line.replace("other", "other[more]")


def test_a_local_package_does_not_take_the_hashes_out_of_an_export():
    solve_here("plain", folder_package("mine", "mine"))
    assert locked("plain").sha256 in cli("export", "-f", "requirements").stdout


@pytest.mark.parametrize("command", ["plan", "solve"])
@pytest.mark.parametrize("place", ["file", "PIP_ONLY_BINARY", "UV_NO_BUILD"])
def test_with_only_binary_no_setup_py_runs(command, place, pypi, tmp_path):
    files = {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "setup.py": "setup(install_requires=f())"}
    files["pyproject.toml"] = '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    pypi.sdist("risky", "1.0", files=files)
    write("requirements.txt", "--only-binary :all:\nrisky\n" if place == "file" else "risky\n")
    variables = {"PIP_ONLY_BINARY": ":all:", "UV_NO_BUILD": "1"}
    env = {name: value for name, value in variables.items() if name == place}
    assert cli(command, *TARGET, "-r", "requirements.txt", env=env, status=None).returncode
    assert not (tmp_path / "ran").exists()


def test_only_binary_can_spare_deepspeed():
    solve_here("-r", write("requirements.txt", "--only-binary :all:\n--no-binary deepspeed\nplain\n"))
    assert locked("plain").is_wheel


def test_no_binary_takes_the_sdist():
    solve_here("-r", write("requirements.txt", "--no-binary modern\nmodern==2.0\n"), "--glibc", "2.35")
    assert not locked("modern").is_wheel


@pytest.mark.parametrize("place", ["tool.uv", "uv.toml", "UV_EXCLUDE_NEWER"])
def test_a_waiting_time_is_kept(place, pypi):
    pypi.wheel("plain", "3.0", day=str(date.today() - timedelta(days=2)))
    setting = 'exclude-newer = "7 days"'
    write("uv.toml", setting) if place == "uv.toml" else None
    variables = {place: "7 days"} if place == "UV_EXCLUDE_NEWER" else {}
    solve_here("-r", project(setting if place == "tool.uv" else ""), env=variables)
    assert locked("plain").version == "2.0"


def test_pre_is_obeyed(pypi):
    pypi.wheel("plain", "3.0rc1")
    solve_here("-r", write("requirements.txt", "--pre\nplain\n"))
    assert locked("plain").version == "3.0rc1"


def test_create_refuses_what_the_site_forbids():
    solve_here("only-sdist")
    said = cli("create", "--no-smoke", env={"PIP_ONLY_BINARY": "only-sdist"}, status=1).stderr
    assert "PIP_ONLY_BINARY allows only wheels" in said and not Path(".dsenv/bin").exists()


@pytest.mark.parametrize("line", ["--no-index", "--exclude-newer 2024-08-30", "--no-binary plain"])
def test_a_new_limit_makes_the_lock_stale(start, line):
    start("plain\n").write_text(f"{line}\nplain\n")
    assert "stale" in cli("check", status=1).stdout


def test_a_variable_outranks_pips_file(tmp_path):
    settings = {"PIP_CONFIG_FILE": str(write(tmp_path / "pip.conf", "[global]\nno-index = true\n"))}
    solve_here(env=settings, status=1)
    solve_here(env=settings | {"PIP_NO_INDEX": "0"})
