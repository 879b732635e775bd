"""A lock is data, and no credential reaches anything that dsenv writes, prints or runs."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import dsenv
from tests.conftest import point_at
from tests.support.commands import cli, files_with, run, write
from tests.support.packages import source_tree
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey

SECRET = "Dummy7Secret9x4Qz"
WHEEL = "pypi/files/plain-1.0-py3-none-any.whl"
SOLVE = ("solve", "--gpu", "a100", "--python", PYTHON, "-o", "env.lock")


def has_secret(text):
    return SECRET.lower() in text.lower()


def with_inputs(lock, **inputs):
    dsenv.write_lock(replace(lock, request=replace(lock.request, **inputs)), "env.lock")


class TestALockIsData:
    @pytest.mark.parametrize("content", [f"machine example.org password {SECRET}\n", f"{SECRET}\n", f"pip=={SECRET}\n"])
    def test_it_cannot_have_a_file_shown(self, solve, tmp_path, content):
        lock = solve()
        write(tmp_path / "home/netrc", content)
        write(".git/config", content)
        Path("requirements.txt").symlink_to(tmp_path / "home/netrc")
        for name in (str(tmp_path / "home/netrc"), ".git/config", "requirements.txt", write("token.txt", content).name):
            for key in ("files", "constraint_files", "ds_configs"):
                with_inputs(lock, **{key: [name]})
                problems = dsenv.check("env.lock")
                assert problems and not has_secret(str(problems))
        with_inputs(lock, files=["requirements.txt"])
        for command, status, answer in (
            ("check", 1, "stale: "),
            ("solve -o env.lock", 2, " as an input"),
            ("outdated", 2, " as an input"),
            ("why torch", 0, "torch 2."),
        ):
            result = cli(*command.split(), "-v", status=status)
            assert answer in result.stdout + result.stderr and not has_secret(result.stdout + result.stderr)

    @pytest.mark.parametrize("text", ["x==${CI_TOKEN}", "${CI_TOKEN}", "pip==1+${CI_TOKEN}", "./${CI_TOKEN}"])
    def test_it_cannot_have_a_variable_shown(self, solve, mirror, monkeypatch, text):
        monkeypatch.setenv("CI_TOKEN", SECRET)
        with_inputs(solve(), requirements=[text])
        mirror.log.clear()
        for command, status, answer in (("check", 1, "stale: "), ("solve -o env.lock", 2, "unconfirmed-input")):
            result = cli(*command.split(), status=status)
            assert answer in result.stdout + result.stderr and not has_secret(result.stdout + result.stderr)
        assert not has_secret(str(mirror.log))

    def test_it_cannot_have_a_variable_sent(self, solve, serve, monkeypatch):
        lock, stranger = solve(), serve()
        monkeypatch.setenv("CI_TOKEN", SECRET)
        monkeypatch.setenv("BASE", f"http://user:{SECRET}@127.0.0.2:9")
        host = stranger.url.removeprefix("http://")
        for text in (
            f"{stranger.url}/{WHEEL}?${{CI_TOKEN}}",
            f"http://u:${{CI_TOKEN}}@{host}/{WHEEL}",
            f"${{BASE}}@{host}/{WHEEL}",
        ):
            with_inputs(lock, requirements=[f"plain @ {text}"])
            cli("solve", "-o", "env.lock", status=2)
        assert not stranger.log

    def test_a_folder_outside_the_project_is_packed_only_on_request(self, solve, tmp_path):
        for name, text in source_tree("mine", "1.0", files={"key": SECRET}).items():
            write(tmp_path / "home/private" / name, text)
        dsenv.write_lock(solve("mine @ ../home/private"), "env.lock")
        pack = ("pack", "--no-dsenv", "-o", "env.bundle")
        assert "outside the project" in cli(*pack, status=2).stderr and not Path("env.bundle").exists()
        cli(*pack, "--allow-path", "../home/private")
        assert files_with(SECRET, ".") == ["env.bundle"]

    def test_a_folder_of_the_repository_is_packed_from_a_lock_below_its_top(self, mirror):
        for name, text in source_tree("mine", "1.0").items():
            write(Path("libs/mine", name), text)
        write(".git/config", "")
        request = dsenv.Request(requirements=["mine @ ../libs/mine"], python=PYTHON)
        lock = dsenv.solve(dsenv.target("a100"), request, base=write("envs/a.lock", "").parent)
        dsenv.write_lock(lock, "envs/a.lock")
        dsenv.pack("envs/a.lock", "env.bundle", with_dsenv=False)
        dsenv.write_lock(replace(lock, direct=(replace(lock.direct[0], path="../.git"),)), "envs/a.lock")
        with pytest.raises(dsenv.InputError, match="holds no package"):
            dsenv.pack("envs/a.lock", "env.bundle", with_dsenv=False)


def in_user_info(serve, monkeypatch):
    server = serve(password=SECRET)
    url = server.url.replace("//", f"//user:{SECRET}@")
    point_at(monkeypatch, url)
    return server, f"plain @ {url}/{WHEEL}"


def in_path(serve, monkeypatch):
    server = serve(token=SECRET)
    point_at(monkeypatch, f"{server.url}/{SECRET}")
    monkeypatch.setenv("BASE", f"{server.url}/{SECRET}/pypi")
    return server, f"plain @ ${{BASE}}/{WHEEL.removeprefix('pypi/')}"


def in_query(serve, monkeypatch):
    server = serve(token=SECRET)
    monkeypatch.setenv("DSENV_INDEX_URL", f"{server.url}/pypi/simple?t={SECRET}")
    return server, f"plain @ {server.url}/{WHEEL}?t={SECRET}"


def in_variables(serve, monkeypatch):
    server = serve(password=SECRET)
    monkeypatch.setenv("UV_INDEX", f"corp={server.url}/private/simple")
    monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "user")
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", SECRET)
    return server, "in-house"


def in_stored_logins(serve, monkeypatch):
    """A keyring for the index, and py-rattler's file for the channel. Each is asked only by its own side."""
    server = serve(password=SECRET)
    point_at(monkeypatch, server.url)
    monkeypatch.setenv("DSENV_CHANNEL_ALIAS", serve(password=SECRET).url.replace("127.0.0.1", "localhost") + "/conda")
    logins = {"localhost": {"BasicHTTP": {"username": "user", "password": SECRET}}}
    monkeypatch.setenv("RATTLER_AUTH_FILE", str(write(Path.home() / "logins.json", json.dumps(logins))))
    backend = f"""import keyring.backend, keyring.credentials
class Ring(keyring.backend.KeyringBackend):
    priority = 1
    set_password = get_password = None
    def get_credential(self, service, user):
        return keyring.credentials.SimpleCredential("user", {SECRET!r}) if "127.0.0.1" in service else None
"""
    write(
        Path.home() / ".config/python_keyring/keyringrc.cfg",
        f"[backend]\ndefault-keyring=ring.Ring\nkeyring-path={Path.home()}\n",
    )
    write(Path.home() / "ring.py", backend)
    return server, "plain"


def in_netrc(serve, monkeypatch):
    server = serve(password=SECRET)
    point_at(monkeypatch, server.url)
    write(Path.home() / ".netrc", f"machine 127.0.0.1 login user password {SECRET}\n").chmod(0o600)
    return server, "plain"


def in_proxy(serve, monkeypatch):
    server = serve()
    point_at(monkeypatch, "http://127.0.0.2:9")
    monkeypatch.setenv("PIP_PROXY", server.url.replace("//", f"//user:{SECRET}@"))
    return server, "plain"


@pytest.mark.parametrize("plant", [in_user_info, in_path, in_query, in_variables, in_stored_logins, in_netrc, in_proxy])
def test_a_planted_secret_is_used_and_turns_up_nowhere(mirror, serve, monkeypatch, tmp_path, caplog, plant):
    server, requirement = plant(serve, monkeypatch)
    monkeypatch.setenv("TMPDIR", str(write(tmp_path / "tmp/.keep", "").parent))
    solved = cli(*SOLVE, requirement, "-v")
    shown = [solved.stdout, solved.stderr]
    assert not files_with(SECRET, tmp_path / "cache", tmp_path / "tmp")
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "another-cache"))
    caplog.set_level(logging.DEBUG, "dsenv")
    dsenv.create(smoke=False)
    shown += [dsenv.export("env.lock", name) for name in ("conda-lock", "pylock", "requirements", "explicit")]
    dsenv.pack("env.lock", "env.bundle", with_dsenv=False)
    server.always["/"] = 410
    shown.append(cli("solve", "-o", "env.lock", "--upgrade", status=3, env={"DSENV_DEBUG": ""}).stderr)
    with pytest.raises(dsenv.SurroundingsError) as failure:
        dsenv.export("env.lock", "pylock")
    assert not [text for text in (*shown, caplog.text, str(failure.value)) if has_secret(text)]
    assert files_with(SECRET, ".", tmp_path / "cache", tmp_path / "another-cache", tmp_path / "tmp") == []


def test_an_address_in_a_variable_needs_the_variable_only_to_be_fetched(mirror, solve, monkeypatch, tmp_path):
    monkeypatch.setenv("WHEEL", f"{mirror.url}/{WHEEL}")
    dsenv.write_lock(solve(files=[write("requirements.txt", "plain @ ${WHEEL}\n").name]), "env.lock")
    assert "127.0.0.1" not in Path("env.lock").read_text()
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "another-cache"))
    monkeypatch.delenv("WHEEL")
    assert dsenv.check() == []
    with pytest.raises(dsenv.InputError, match=r"\$\{WHEEL\}"):
        dsenv.create(smoke=False)
    Path("requirements.txt").unlink()
    monkeypatch.setenv("WHEEL", f"{mirror.url}/{WHEEL}")
    dsenv.create(smoke=False)


def test_a_token_that_is_typed_into_a_packages_path_is_refused(solve, mirror):
    with pytest.raises(dsenv.InputError, match="has a token in its path") as refusal:
        solve(f"plain @ {mirror.url}/{SECRET}/{WHEEL}")
    assert not has_secret(str(refusal.value))


def test_a_git_password_is_in_no_argument_and_no_file(mirror, serve, host, tmp_path, monkeypatch):
    for name, text in source_tree("mine", "1.0").items():
        write(tmp_path / "work" / name, text)
    git = (shutil.which("git"), "-c", "user.name=a", "-c", "user.email=a@example.org")
    for command in (("init", "-b", "main"), ("add", "."), ("commit", "-m", "a"), ("update-server-info",)):
        run(*git, *command, cwd=tmp_path / "work")
    write(host / "bin/git", f'#!/bin/sh\necho "$@" >> {tmp_path}/arguments\nexec {git[0]} "$@"\n', executable=True)
    url = serve(tmp_path, password=SECRET).url.replace("//", "//user:${GIT_PASSWORD}@")
    monkeypatch.setenv("GIT_PASSWORD", SECRET)
    write("requirements.txt", f"mine @ git+{url}/work/.git@main\n")
    cli(*SOLVE, "-r", "requirements.txt")
    monkeypatch.setenv("DSENV_CACHE_DIR", str(tmp_path / "another-cache"))
    dsenv.create(smoke=False)
    assert "fetch" in (tmp_path / "arguments").read_text() and files_with(SECRET, tmp_path) == []
    assert dsenv.check() == []


def test_online_sends_no_stored_login_to_an_address_under_review(mirror, serve, monkeypatch):
    other = serve()
    project = '[project]\nname = "p"\nversion = "1"\ndependencies = ["only-here"]\n'
    write("pyproject.toml", f'{project}[[tool.uv.index]]\nname = "team"\nurl = "{other.url}/private/simple"\n')
    cli("solve", "--gpu", "a100", "-r", "pyproject.toml", "-o", "env.lock")
    monkeypatch.setenv("UV_INDEX_TEAM_USERNAME", "user")
    monkeypatch.setenv("UV_INDEX_TEAM_PASSWORD", SECRET)
    other.password = SECRET
    assert "access-denied" in cli("check", "--online", status=3).stderr
    cli("check", "--online", "--index", f"team={other.url}/private/simple")


@pytest.mark.parametrize("entry", ["plain[${CI_TOKEN}]", "${CI_TOKEN}x", "x @ ${CI_TOKEN}.example.org/x-1.tar.gz"])
def test_solve_takes_over_no_variable_that_would_be_sent_or_written(entry, solve, mirror, monkeypatch):
    lock = solve("plain")
    dsenv.write_lock(replace(lock, request=replace(lock.request, requirements=(entry,))), "env.lock")
    monkeypatch.setenv("CI_TOKEN", SECRET)
    for command in (("solve", "-o", "env.lock"), ("outdated",)):
        assert "error[unconfirmed-input]" in cli(*command, status=2).stderr
    assert SECRET.lower() not in f"{mirror.log} {Path('env.lock').read_text()}".lower()


def test_a_space_hides_no_variable_in_an_address(solve):
    lock = solve("plain")
    dsenv.write_lock(replace(lock, request=replace(lock.request, find_links=("http://example.org/ ${A}",))), "env.lock")
    with pytest.raises(dsenv.InputError, match="variable inside an address"):
        dsenv.read_lock("env.lock")
