"""flash-attn and its like get a stack that they can have, and a prebuilt wheel where there is one."""

from pathlib import Path

import pytest

import dsenv
from dsenv.lock.model import locked_versions
from dsenv.metadata.extension_sdist import read_row
from tests.resolve.test_binaries import A100, H100, TAG, solved
from tests.support.commands import cli, cli_json, run, write
from tests.support.compiled import NEW_ABI, binary_wheel, extension_files
from tests.support.packages import sha256, source_tree
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

NEW_GLIBC = ("--glibc", "2.35")
WHEEL = f"flash_attn-2.8.3.post2+cu12torch2.8cxx11abiTRUE-{TAG}.whl"
FOLDER = "team/flash-attention/releases/download/v2.8.3.post2"


@pytest.fixture(autouse=True)
def releases(mirror, serve, tmp_path, monkeypatch):
    """A stand-in for the release host, with one wheel."""
    server = serve(tmp_path / "releases")
    server.wheel = binary_wheel(server.root / FOLDER, WHEEL, symbols=[NEW_ABI, "GLIBC_2.32"])
    monkeypatch.setenv("DSENV_RELEASES_URL", server.url)
    return server


def planned(*arguments):
    plan = cli_json("plan", *arguments)
    return plan["torch"], [build["prebuilt"] or f"{build['version']} {build['archs']}" for build in plan["builds"]]


class TestStack:
    def test_torch_is_one_that_it_compiles_against(self):
        plan = cli_json("plan", *H100, *NEW_GLIBC, "flash-attn", "--no-prebuilt")
        assert plan["torch"] == "2.13.0+cu130" and "need C++20" in plan["not_newer"][0]
        [build] = plan["builds"]
        assert (build["package"], build["archs"]) == ("flash-attn", ["9.0"]) and build["minutes"] > 60

    def test_so_it_is_where_another_package_brings_it(self):
        assert planned(*H100, *NEW_GLIBC, "rl-trainer", "--default-sources-only") == ("2.13.0+cu130", ["2.8.3 ['9.0']"])

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            (("--gpu", "v100", "flash-attn"), "flash-attn 2.8.3.post2 cannot run on V100 (7.0)"),
            (("--gpu", "t4", "rl-trainer"), "flash-attn==2.8.3 (for rl-trainer 1.0)"),
            (("--gpu", "b200", "flash-attn==2.6.3"), "cannot run on B200"),
            (("--gpu", "none", "flash-attn", "--no-prebuilt"), "without a GPU"),
            ((*H100, "flash-attn", "torch==2.16.0"), '"torch==2.13.0" in place of'),
            ((*A100, "causal-conv1d==1.4.0", "torch==2.6.0"), "its sdist lacks the sources"),
        ],
    )
    def test_a_refusal_names_the_cause(self, arguments, words):
        assert words in cli("plan", *arguments, status=1).stderr

    def test_an_older_release_is_taken_for_an_older_gpu(self):
        assert planned("--gpu", "v100", *A100[2:], "causal-conv1d", "--no-prebuilt")[1] == ["1.6.1 ['7.0']"]

    def test_each_kind_of_gpu_gets_one_architecture(self):
        gpus = ("--gpu", "4090", "--gpu", "a40", *H100)
        assert planned(*gpus, *NEW_GLIBC, "flash-attn", "--no-prebuilt")[1] == ["2.8.3.post2 ['8.0', '9.0']"]

    def test_a_fork_is_read_from_its_sources(self):
        for name, text in source_tree("flash-attn", "3.0", ["torch"], extension_files("fork")).items():
            write(f"fork/{name}", text)
        assert read_row(Path("fork")) == {"files": 4, "archs": "8.0 9.0", "std": "17", "requires": "torch"}
        assert planned(*H100, "./fork") == ("2.13.0+cu130", [" ['9.0']"])


class TestPrebuilt:
    def test_a_wheel_for_python_3_7_has_the_m_of_its_abi(self):
        arguments = ("--gpu", "a100", "--python", "3.7", "torch==1.13.1", "flash-attn==2.3.6")
        assert "-cp37-cp37m-linux_x86_64.whl" in planned(*arguments)[1][0]

    def test_a_plan_prefers_it_and_asks_no_release_host(self, releases):
        assert planned(*H100, *NEW_GLIBC, "flash-attn") == ("2.8.0+cu128", [WHEEL]) and not releases.log

    @pytest.mark.parametrize(
        ("arguments", "wheel"),
        [
            (("flash-attn",), "flash_attn-2.7.4.post1+cu12torch2.6cxx11abiFALSE"),  # on glibc 2.28
            (("flash-attn", "torch==2.6.0", *NEW_GLIBC), "flash_attn-2.7.4.post1+cu12torch2.6cxx11abiFALSE"),
            (("flash-attn==2.6.3",), "flash_attn-2.6.3+cu123torch2.4cxx11abiFALSE"),
            (("causal-conv1d", *NEW_GLIBC), "causal_conv1d-1.7.0+cu12torch2.10cxx11abiTRUE"),
        ],
    )
    def test_its_name_is_that_of_the_stack(self, arguments, wheel):
        assert planned(*A100, *arguments)[1] == [f"{wheel}-{TAG}.whl"]

    def test_it_costs_no_other_package_a_release(self):
        assert planned(*A100, *NEW_GLIBC, "flash-attn", "new-engine") == ("2.10.0+cu128", ["2.8.3.post2 ['8.0']"])

    def test_it_is_locked_by_its_hash_and_installed(self, releases, monkeypatch, tmp_path):
        lock, said = solved(*H100, *NEW_GLIBC, "flash-attn")
        [file] = [file for file in lock.pypi if file.name == "flash-attn"]
        assert (file.index, file.file, file.sha256) == ("releases/v2.8.3.post2", WHEEL, sha256(releases.wheel))
        text = Path("env.lock").read_text()
        assert lock.min_glibc == "2.32" and f"Prebuilt: {WHEEL}" in said and "example.org" not in text
        assert [recipe.package for recipe in lock.recipes] == ["deepspeed"] and cli("check").returncode == 0

        monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "other-cache"))
        releases.log.clear()
        solved()
        assert Path("env.lock").read_text() == text and not releases.log
        cli("create", "--no-smoke")
        assert WHEEL in run(".dsenv/bin/python", "-c", "import flash_attn; print(flash_attn.WHEEL)").stdout
        assert "drifted" not in cli("create", "--no-smoke").stderr
        assert f"{releases.url}/{FOLDER}/" in cli("export", "--format", "requirements").stdout

    def test_without_a_mirror_the_address_is_the_sdists(self, monkeypatch):
        solved(*H100, *NEW_GLIBC, "flash-attn")
        monkeypatch.delenv("DSENV_RELEASES_URL")
        assert f"https://releases.example.org/{FOLDER}/" in cli("export", "--format", "requirements").stdout

    def test_a_swapped_wheel_is_not_installed(self, releases, monkeypatch, tmp_path):
        solved(*H100, *NEW_GLIBC, "flash-attn")
        binary_wheel(releases.wheel.parent, WHEEL, "libevil.so")
        monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "other-cache"))
        assert "error[hash-mismatch]" in cli("create", "--no-smoke", status=3).stderr

    @pytest.mark.parametrize("fault", ["gone", "down", "login page", "misnamed"])
    def test_a_failing_host_fails_the_solve_and_changes_no_choice(self, releases, fault):
        if fault == "gone":
            releases.wheel.unlink()
        elif fault == "down":
            releases.faults[WHEEL] = [503] * 10
        elif fault == "login page":
            releases.wheel.write_text("<html>Log in</html>")
        else:
            binary_wheel(releases.wheel.parent, WHEEL, "libcudart.so.13")
        result = cli("solve", *H100, *NEW_GLIBC, "flash-attn", status=1 if fault == "misnamed" else 3)
        assert "--no-prebuilt" in result.stderr and not result.stdout

    def test_a_lock_that_compiles_it_keeps_its_stack(self):
        solved(*A100, *NEW_GLIBC, "flash-attn", "torch==2.10.0")
        assert solved("flash-attn", "--replace-inputs", "--python", PYTHON)[0].stack.torch == "2.10.0+cu128"
        assert solved("-U")[0].stack.torch == "2.8.0+cu128"


class TestFindLinks:
    FOR = "flash_attn-2.8.3+cu12torch{}cxx11abiTRUE-" + TAG + ".whl"

    @pytest.fixture
    def wheels(self):
        return [binary_wheel("wheels", self.FOR.format(torch)) for torch in ("2.7", "2.9")]

    def file(self, *arguments):
        lock, _ = solved(*arguments)
        [file] = [file for file in lock.pypi if file.name == "flash-attn"]
        return file.index, file.file

    def test_the_stack_follows_a_folder_and_create_finds_it_again(self, wheels, releases, monkeypatch, tmp_path):
        assert self.file(*H100, *NEW_GLIBC, "flash-attn", "--find-links", "wheels") == ("links/found", wheels[1].name)
        assert locked_versions(dsenv.read_lock("env.lock"))["torch"] == "2.9.1+cu128" and not releases.log
        text = Path("env.lock").read_text()
        solved()
        assert Path("env.lock").read_text() == text
        monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "other-cache"))
        cli("create", "--no-smoke")

    def test_the_build_follows_a_pinned_torch(self, wheels):
        write("requirements.txt", "-f wheels\nflash-attn\ntorch==2.7.1\n")
        assert self.file(*A100, "-r", "requirements.txt")[1] == wheels[0].name

    def test_where_none_fits_it_is_compiled(self, wheels):
        found = self.file(*A100, "flash-attn", "torch==2.10.0", "--find-links", "wheels")
        assert found == ("pypi", "flash_attn-2.8.3.post2.tar.gz")

    def test_a_page_stays_out_of_the_lock_and_is_not_dropped_silently(self, wheels, serve):
        write("wheels/index.html", "".join(f'<a href="{wheel.name}">a wheel</a>' for wheel in wheels))
        page = serve(Path.cwd(), password="secret").url.replace("://", "://user:secret@") + "/wheels/"
        assert self.file(*A100, "flash-attn", "--find-links", page)[1] == wheels[1].name
        assert "127.0.0.1" not in Path("env.lock").read_text()
        assert "--find-links URL again" in cli("solve", "-o", "env.lock", status=2).stderr
        assert self.file("--find-links", page)[1] == wheels[1].name

    def test_it_serves_a_prebuilt_wheel_where_the_host_is_out_of_reach(self, releases, monkeypatch, tmp_path):
        solved(*H100, *NEW_GLIBC, "flash-attn")
        monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "other-cache"))
        monkeypatch.setenv("DSENV_RELEASES_URL", "http://127.0.0.1:9")
        cli("create", "--no-smoke", "--find-links", releases.wheel.parent)

    def test_a_missing_folder_is_named(self):
        write("requirements.txt", "--find-links=no-such\nplain\n")
        assert "no-such is named as a source" in cli("solve", *A100, "-r", "requirements.txt", status=3).stderr
        assert "no-such" in cli("plan", *A100, "plain", "--find-links", "no-such", status=2).stderr
