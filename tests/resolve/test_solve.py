"""From a request to a lock, with real uv and py-rattler."""

import shutil
from pathlib import Path

import pytest

import dsenv
from dsenv.lock.format.write import dump_lock
from tests.conftest import point_at
from tests.support.commands import cli, cli_json, run, stand_in_smi, write
from tests.support.packages import sha256, source_tree
from tests.support.registry import PYTHON, nvcc_script


def versions(lock):
    return {package.name: package.version for package in lock.python_packages}


def conda_names(lock):
    return {file.name: file.channel for file in lock.conda}


def test_the_main_command_writes_only_the_lock_to_stdout(mirror, host, registries):
    stand_in_smi(host / "bin", [("NVIDIA GeForce RTX 4090", "8.9")], "535.183.01")
    result = cli("solve", "--gpu", "auto")
    lock = dsenv.read_lock(write("env.lock", result.stdout))
    assert lock.stack.torch in result.stderr
    assert "127.0.0.1" not in result.stdout and str(Path.cwd()) not in result.stdout
    assert {file.sha256 for file in lock.pypi_files} == {
        sha256(registries[0] / "pypi/files" / file.file) for file in lock.pypi_files
    }
    assert [[tool.name for tool in recipe.tools] for recipe in lock.recipes] == [["tinybuild"]]


def test_the_same_inputs_give_the_same_bytes_from_any_mirror(solve, serve, monkeypatch, tmp_path):
    first = dump_lock(solve("plain"))
    point_at(monkeypatch, serve().url)
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "another-cache"))
    monkeypatch.setenv("UV_RESOLUTION", "lowest")
    assert dump_lock(solve("plain")) == first


def test_deepspeeds_requirements_come_from_the_table(solve):
    found = versions(solve("deepspeed[tune]"))
    assert {"nvidia-ml-py", "setuptools", "pip", "plain"} <= found.keys()
    assert "only-on-the-build-machine" not in found


def test_undeclared_caps_are_locked(solve):
    found = versions(solve("torch==2.1.2", "deepspeed==0.10.3", python="3.10"))
    assert (found["numpy"], found["pydantic"], found["setuptools"]) == ("1.25.0", "1.10.0", "69.0")


def test_only_libraries_that_torch_does_not_bring_come_from_conda(solve):
    assert {name for name in conda_names(solve()) if name.startswith("libcu")} == {"libcurand-dev"}


def test_the_wheel_suits_the_targets_glibc(mirror):
    for glibc, tag in (("2.28", "manylinux2014"), ("2.35", "manylinux_2_34")):
        lock = dsenv.solve(dsenv.target("a100", glibc=glibc), dsenv.Request(requirements=["picky"]))
        assert tag in next(file.file for file in lock.pypi if file.name == "picky")
        assert lock.min_glibc == {"2.28": "2.28", "2.35": "2.34"}[glibc]


def test_an_older_release_with_a_wheel_beats_compiling_the_newest(solve):
    assert versions(solve("modern"))["modern"] == "1.0"
    assert "modern-2.0.tar.gz" in [file.file for file in solve("modern>1").pypi]


def test_a_refusal_asks_no_registry(mirror):
    assert "error[no-stack]" in cli("solve", "--gpu", "5090", "torch==2.4.*", status=1).stderr
    assert mirror.log == []


def test_an_unreachable_registry_exits_with_3():
    assert "error[network]" in cli("solve", "--gpu", "a100", status=3).stderr


def test_an_arm_lock(solve):
    lock = solve(gpu="gh200", driver="580", platform="linux-aarch64")
    assert {file.subdir for file in lock.conda} == {"linux-aarch64"}
    with pytest.raises(dsenv.NoFitError, match="is for linux-aarch64"):
        dsenv.create(lock)


def test_an_old_python_gets_the_header_that_python_h_includes(solve):
    for python, needed in (("3.8", True), ("3.9", False)):
        assert ("libxcrypt" in {file.name for file in solve("torch==2.4.1", python=python).conda}) == needed


def test_ops_bring_what_they_need(solve):
    lock = solve(ops=["async_io", "cpu_lion"])
    assert "libaio" in conda_names(lock)
    assert list(lock.stack.ops) == ["cpu_adam", "fused_adam", "async_io", "cpu_lion"]


class TestOtherSources:
    def test_cuda_11_comes_whole_from_its_label(self, solve):
        found = conda_names(solve("torch==1.13.1", "deepspeed==0.9.3", python="3.10"))
        from_label = {name for name, channel in found.items() if channel == "nvidia/label/cuda-11.8.0"}
        libraries = {f"lib{name}{ending}" for name in ("curand", "cusolver", "cusparse") for ending in ("", "-dev")}
        assert (
            from_label == {"cuda-nvcc", "cuda-cudart", "cuda-cudart-dev", "cuda-cccl", "cuda-profiler-api"} | libraries
        )
        assert found["gxx"] == "conda-forge"

    def test_an_old_label_has_other_names(self, solve):
        found = conda_names(solve("torch==1.12.1+cu113", "deepspeed==0.6.5", gpu="a100", python="3.10"))
        assert {"cuda-thrust", "libcublas"} <= found.keys() and "libcublas-dev" not in found

    def test_cuda_12_from_its_label_on_request(self, solve):
        lock = solve(cuda_channel="nvidia")
        assert conda_names(lock)["cuda-nvcc-impl"] == "nvidia/label/cuda-12.8.1"
        assert "cuda-nvcc" not in conda_names(lock) and lock.stack.evidence == "derived"

    def test_only_the_torch_family_comes_from_the_pytorch_index(self, solve, registries):
        lock = solve("torch==2.7.1+cu118", "vision-tools", python="3.10")
        from_index = {file.name: file for file in lock.pypi if file.index == "pytorch/cu118"}
        assert from_index.keys() == {"torch", "torchvision"} and versions(lock)["tqdm"] == "30.0"
        assert from_index["torch"].file == "torch-2.7.1+cu118-cp310-cp310-linux_x86_64.whl"
        assert from_index["torch"].sha256 == sha256(registries[0] / "torch-files" / from_index["torch"].file)

    def test_arms_triton_comes_from_the_pytorch_index_too(self, solve):
        lock = solve("torch==2.7.1+cu128", gpu="gh200", driver="570", python="3.10")
        assert {file.name for file in lock.pypi if file.index == "pytorch/cu128"} == {"torch", "triton"}
        assert dsenv.check(lock) == []

    def test_the_pytorch_indexs_dates_do_not_count(self, solve):
        lock = solve("torch==1.12.0+cu116", "torchvision", gpu="a100", python="3.10", exclude_newer="2024-01-01")
        assert versions(lock)["torchvision"] == "0.13.0+cu116"

    def test_a_plan_never_asks_the_pytorch_index(self, mirror):
        assert cli_json("plan", "--gpu", "a100", "torch==2.7.1+cu118", "plain")["torch_index"] == "pytorch"
        assert not mirror.asked("/whl")

    def test_a_sites_toolkit_is_solved_around_and_checked_again(self, solve, create, tmp_path):
        home = tmp_path / "cuda"
        write(home / "bin/nvcc", nvcc_script("12.2"), executable=True)
        write(home / "include/cuda_runtime.h", "site")
        write(home / "include/crt/host_config.h", "#if __GNUC__ > 11\n\n#error -- unsupported GNU version\n")
        lock = solve(cuda_home=str(home))
        assert (lock.stack.cuda, lock.stack.gxx, lock.stack.evidence) == ("12.2", "11", "derived")
        assert not any("cu" in name for name in conda_names(lock))
        prefix = create(lock)
        assert cli("run", "--", "sh", "-c", "echo $CUDA_HOME; command -v nvcc").stdout.split() == [
            str(home),
            f"{home}/bin/nvcc",
        ]
        assert (prefix / "dsenv/include/cuda_runtime.h").read_text() == "site"
        write(home / "bin/nvcc", nvcc_script("12.4"), executable=True)
        with pytest.raises(dsenv.NoFitError, match=r"around nvcc 12\.2.*now holds nvcc 12\.4"):
            create(lock, "other")
        with pytest.raises(dsenv.InputError, match="is not a CUDA toolkit"):
            solve(cuda_home=str(tmp_path))


class TestSteering:
    def test_a_pin_on_any_package_steers_torch(self, solve):
        lock = solve("torchvision==0.19.1")
        assert lock.stack.torch == "2.4.1+cu121"
        assert "torchvision==0.19.1" in lock.stack.reasons["torch"]

    def test_torch_gives_way_before_a_package_falls_back_to_an_ancient_release(self, solve):
        lock = solve("engine")
        assert (versions(lock)["engine"], lock.stack.torch) == ("1.0", "2.6.0+cu124")

    def test_the_next_stack_is_tried(self, solve):
        assert solve("old-web").stack.deepspeed == "0.14.5"

    def test_python_gives_way_to_a_wheel(self, solve):
        assert solve("old-binary", python="").stack.python == "3.10"

    def test_a_final_failure_is_in_the_users_terms(self, solve):
        with pytest.raises(dsenv.NoFitError, match=r"(?s)torchvision==0\.31\.0.*needs driver 580 or newer, not 535"):
            solve("torchvision==0.31.0")
        with pytest.raises(dsenv.NoFitError, match="no-such-package was not found"):
            solve("no-such-package")
        with pytest.raises(dsenv.NoFitError, match=r"engine.*torch==2\.6\.0"):
            solve("engine==1.0", "torch==2.4.1")

    def test_a_conflict_that_uv_explains_at_length_does_not_end_the_search(self, solve):
        assert solve("server").stack.torch == "2.6.0+cu124"

    def test_a_conflict_names_only_the_requirements_that_cause_it_in_a_few_lines(self, solve):
        with pytest.raises(dsenv.NoFitError) as refusal:
            solve("plain", "server", "other", "tool", "needs-new-torch", "picky", gpu="h100", driver="580")
        headline, *explanation = refusal.value.message.splitlines()
        assert refusal.value.code == "pypi-conflict"
        assert headline == "Your requirements server and needs-new-torch cannot be met together:"
        assert len(explanation) == 4 and "torch==2.6.0" in explanation[0] and explanation[-1].endswith("unsatisfiable.")

    def test_exclude_newer_reaches_unpinned_dependencies(self, solve):
        found = versions(solve("plain", exclude_newer="2024-08-01"))
        assert (found["plain"], found["numpy"]) == ("1.0", "1.25.0")

    def test_conda_packages_and_pypi_packages_agree(self, solve):
        lock = solve(conda=["numpy", "bioconda::kalign", "vision-tools"])
        assert conda_names(lock)["kalign"] == "bioconda" and "pytorch" not in conda_names(lock)
        assert "numpy" in conda_names(lock) and "numpy" not in versions(lock) and "vision-tools" in versions(lock)


def commit(folder, files):
    for name, text in files.items():
        write(folder / name, text)
    git = ("git", "-C", folder, "-c", "user.name=dsenv", "-c", "user.email=dsenv@example.org")
    run(*git, "init", "-q", "-b", "main")
    run(*git, "add", ".")
    run(*git, "commit", "-qm", "change")
    return run(*git, "rev-parse", "HEAD").stdout.strip()


class TestSourcePackages:
    def built_with(self, prefix, package):
        return eval(run(prefix / "bin/python", "-c", f"import {package}; print({package}.BUILT_WITH)").stdout)

    def test_a_package_that_needs_torch_is_built_last_with_the_toolchain(self, solve, create):
        lock = solve("kernels")
        assert "plain" in versions(lock)
        prefix = create(lock)
        assert self.built_with(prefix, "kernels") == {"torch": True, "cxx": f"{prefix}/bin/x86_64-conda-linux-gnu-g++"}
        assert self.built_with(prefix, "deepspeed")["torch"] is False
        assert "No module named 'tinybuild'" in run(prefix / "bin/python", "-c", "import tinybuild", status=1).stderr

    @pytest.mark.parametrize(("day", "tools"), [("2024-08-01", "other setuptools wheel"), ("", "other setuptools")])
    def test_what_a_backend_asks_for_once_it_runs_is_locked(self, solve, day, tools):
        recipes = {recipe.package: recipe for recipe in solve("classic", exclude_newer=day).recipes}
        assert [tool.name for tool in recipes["classic"].tools] == tools.split()

    def test_a_failed_build_shows_its_first_error(self, solve, create):
        with pytest.raises(dsenv.NoFitError, match=r"broken\.c:1:1: error: no such thing"):
            create(solve("broken"))

    def test_git_is_locked_to_a_commit_and_stays_there(self, solve, create, tmp_path):
        first = commit(tmp_path / "repo", source_tree("from-git", "1.0", ["plain"]))
        asked = f"git+{(tmp_path / 'repo').as_uri()}@main"
        lock = solve(asked)
        assert [(entry.name, entry.ref, entry.commit) for entry in lock.direct] == [("from-git", "main", first)]
        second = commit(tmp_path / "repo", source_tree("from-git", "2.0"))
        assert solve(asked, keep=lock) == lock
        assert solve(asked).direct[0].commit == second
        assert run(create(lock) / "bin/python", "-c", "import from_git; print(from_git.__version__)").stdout == "1.0\n"

    def test_a_deepspeed_fork_is_held_to_its_versions_rules(self, solve, create, tmp_path):
        sources = {
            "version.txt": "0.12.4\n",
            "setup.py": "",
            "requirements/requirements.txt": "torch\nnumpy\nplain\n",
            "op_builder/builder.py": "cuda_minor_mismatch_ok = {12: ['12.0', '12.1']}\ndef cxx_args(): return ['-std=c++17']\n",
        }
        commit(tmp_path / "fork", source_tree("deepspeed", "0.12.4", files=sources))
        lock = solve(f"deepspeed @ git+{(tmp_path / 'fork').as_uri()}", python="3.11" if PYTHON > "3.12" else PYTHON)
        assert (lock.stack.deepspeed, lock.stack.torch, lock.stack.evidence) == ("0.12.4", "2.3.1+cu121", "derived")
        assert versions(lock)["numpy"] == "1.25.0" and "plain" in versions(lock)

    def test_local_folders_and_wheels_move_with_the_project(self, mirror, registries, tmp_path, monkeypatch):
        for name in ("live", "copied"):
            for file, text in source_tree(name, "1.0").items():
                write(Path("libs", name, file), text)
        shutil.copy(registries[0] / "pypi/files/plain-1.0-py3-none-any.whl", "libs")
        Path("envs").mkdir()
        given = ("-e", "libs/live", Path("libs/copied").resolve(), "libs/plain-1.0-py3-none-any.whl")
        cli("solve", "--gpu", "a100", "--python", PYTHON, *given, "-o", "envs/env.lock")
        assert str(tmp_path) not in Path("envs/env.lock").read_text()
        monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
        cli("check", "envs/env.lock")
        cli("create", "envs/env.lock", "--no-smoke")
        write("libs/live/live/__init__.py", "__version__ = 'edited'")
        said = cli(
            "run",
            "python",
            "-c",
            "import live, copied, plain; print(live.__version__, copied.__version__, plain.__version__)",
        )
        assert said.stdout == "edited 1.0 1.0\n"


def test_a_wheel_is_locked_although_pylock_forbids_its_sdists_ending(solve):
    assert "ancient-1.0-py3-none-any.whl" in [file.file for file in solve("ancient").pypi]


def test_a_wheel_whose_index_gives_no_hash_is_downloaded_once(solve, registries):
    files = registries[1]
    files.sent_to_dsenv.clear()
    solve("torch==2.7.1+cu118", python="3.10")
    assert "/torch-files/torch-2.7.1+cu118-cp310-cp310-linux_x86_64.whl" in files.sent_to_dsenv
    files.sent_to_dsenv.clear()
    solve("torch==2.7.1+cu118", "plain", python="3.10")
    assert files.sent_to_dsenv == []
