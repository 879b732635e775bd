"""pack and create --from. The real one, in a namespace without a network, is in cluster/."""

import hashlib
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import dsenv
from dsenv.bundle import archive
from dsenv.bundle.source import open_bundle
from dsenv.inputs.folders import project_files
from dsenv.install.build.cache import BuildCache
from dsenv.util.progress import SILENT
from tests.support.commands import SAMPLES, cli, plain_version, run, write
from tests.support.packages import Index, source_tree

pytestmark = pytest.mark.journey


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Move to a machine that has the bundle and nothing else."""

    def move():
        (tmp_path / "far").mkdir()
        shutil.move("env.bundle", tmp_path / "far")
        monkeypatch.chdir(tmp_path / "far")
        for folder in ("project", "cache"):
            shutil.rmtree(tmp_path / folder)

    return move


def project(folder, name):
    for path, text in source_tree(name, "1.0").items():
        write(Path(folder, path), text)
    return Path(folder).resolve()


def members(path="env.bundle"):
    with tarfile.open(path) as bundle:
        return {member.name: bundle.extractfile(member).read() for member in bundle}


def tar(*entries):
    """Each entry is a name, its content and further fields of its header."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as bundle:
        for name, content, fields in entries:
            member = tarfile.TarInfo(name)
            for field, value in {"size": len(content), **fields}.items():
                setattr(member, field, value)
            bundle.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def rewrite(contents, *more, listed=False):
    """With `listed`, the manifest is made to agree, as a forger would."""
    if listed:
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items() if name != "bundle.json"}
        contents["bundle.json"] = json.dumps({"format": 1, "members": hashes}).encode()
    Path("env.bundle").write_bytes(tar(*((name, data, {}) for name, data in contents.items()), *more))


def refusal():
    with pytest.raises(dsenv.InputError) as caught:
        dsenv.create(bundle="env.bundle", smoke=False)
    assert not Path(".dsenv").exists()
    return caught.value.message


def test_every_kind_of_package_travels(solve, mirror, elsewhere, tmp_path):
    repository = project(tmp_path / "project/repository", "from-git")
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qmx"],
    ):
        run("git", *command, cwd=repository)
    write(project("folder", "from-folder") / "venv/pyvenv.cfg", "left behind")
    wheel = Index(tmp_path / "pages", Path("wheels"), "").wheel("from-file", "1.0")
    by_address = f"other @ {mirror.url}/pypi/files/other-1.0-py3-none-any.whl"
    dsenv.write_lock(
        solve("plain==1.0", "kernels", "./folder", f"./{wheel}", f"git+file://{repository}", by_address), "env.lock"
    )
    run("sha256sum", "--check", input=cli("pack", "-o", "env.bundle", "--no-dsenv").stdout)
    assert b"left behind" not in Path("env.bundle").read_bytes()
    elsewhere()
    mirror.log.clear()
    cli("create", "--from", "env.bundle", "--no-smoke")
    cli("run", "python", "-c", "import from_git, from_folder, from_file, other, kernels, deepspeed")
    assert plain_version() == "1.0" and not mirror.log


def test_a_folder_is_packed_as_git_sees_it():
    run("git", "init", "-q", project("mine", "mine"))
    write("mine/.gitignore", "*.ckpt\n")
    write("mine/model.ckpt", "large")
    Path("mine/submodule").mkdir()
    run("git", "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},submodule", cwd="mine")
    assert sorted(project_files(Path("mine"))) == [".gitignore", "PKG-INFO", "mine/__init__.py", "pyproject.toml"]


def test_spaces_and_accents_work_everywhere_but_in_the_prefix(solve, tmp_path, monkeypatch):
    odd = tmp_path / "mon café"
    (odd / "tmp").mkdir(parents=True)
    monkeypatch.chdir(odd)
    monkeypatch.setenv("DSENV_CACHE_DIR", str(odd / "the cache"))
    monkeypatch.setenv("TMPDIR", str(odd / "tmp"))
    project("the folder", "from-folder")
    dsenv.write_lock(solve("plain==1.0", "kernels", "./the folder"), "my env.lock")
    cli("pack", "my env.lock", "-o", "my bundle", "--no-dsenv")
    assert "error[bad-prefix]" in cli("create", "my env.lock", "-p", "env", status=2).stderr
    for source, prefix in ((["my env.lock"], "été"), (["--from", "my bundle"], "hôte")):
        cli("create", *source, "--no-smoke", "-p", tmp_path / prefix)
        assert plain_version(tmp_path / prefix) == "1.0"


def test_the_same_lock_gives_the_same_bundle_also_offline(solve):
    lock = solve()
    first = dsenv.pack(lock, "env.bundle", with_dsenv=False)
    assert dsenv.pack(lock, "env.bundle", with_dsenv=False, site=dsenv.Site(offline=True)) == first


def test_an_editable_package_must_come_along(solve, elsewhere):
    project("mine", "mine")
    dsenv.write_lock(solve(editables=["./mine"]), "env.lock")
    assert "Bring mine along" in cli("pack", "-o", "env.bundle", "--no-dsenv").stderr
    elsewhere()
    assert "does not exist" in refusal()
    project("mine", "mine")
    dsenv.create(bundle="env.bundle", smoke=False)
    assert cli("run", "python", "-c", "import mine; print(mine.__file__)").stdout.startswith(os.getcwd())


def test_another_file_is_not_overwritten(solve):
    with pytest.raises(dsenv.InputError, match="is no bundle"):
        dsenv.pack(solve(), write("thesis.tex", "years"))
    assert Path("thesis.tex").read_text() == "years"


def test_format_1_opens_whole():
    bundle = archive.Archive(SAMPLES / "format-1.bundle")
    for name in bundle.hashes:
        bundle.check(name)
    assert bundle.text("env.lock") == (SAMPLES / "format-1.lock").read_text() and len(bundle.hashes) == 4


def test_format_2_opens_whole():
    with open_bundle(SAMPLES / "format-2.bundle") as (lock, source):
        assert source.fetch(source.locate(lock.pypi[0]), print).read_text() == lock.pypi[0].file
        cache = BuildCache(SILENT, source.built)
        assert cache.find_wheel(["a" * 64]).read_bytes() == b"wheel"
        assert [path.read_bytes() for path in cache.ops("b" * 64).values()] == [b"object"]


class TestDamage:
    @pytest.fixture(autouse=True)
    def packed(self, solve, elsewhere):
        project("folder", "from-folder")
        dsenv.pack(solve("plain", "./folder"), "env.bundle", with_dsenv=False)
        elsewhere()

    def test_what_a_copy_can_do_to_it(self, tmp_path):
        whole, contents = Path("env.bundle").read_bytes(), members()
        for end in (0, 100, 1000, *range(5000, len(whole) - 11000, len(whole) // 7)):
            Path("env.bundle").write_bytes(whole[:end])
            assert "cut short" in (said := refusal()) or "not a dsenv bundle" in said
        for part in ("env.lock", "plain-", "gxx-", "sources/"):
            name = next(name for name in contents if part in name)
            rewrite(contents | {name: contents[name][:-1] + b"?"})
            assert "is damaged" in refusal()
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # or its intact copy would be used
        rewrite(contents | {"bundle.json": b'{"format": 3}'})
        assert "has format 3" in refusal()

    def test_the_lock_decides_what_a_file_must_be(self):
        contents = members()
        rewrite(contents | {next(name for name in contents if "plain-" in name): b"another"}, listed=True)
        assert "was not installed" in refusal()

    def test_no_member_gets_out(self, tmp_path):
        contents, out = members(), tmp_path / "out"
        out.mkdir()
        link = {"type": tarfile.SYMTYPE, "linkname": str(out)}
        for extra in (
            (f"{out}/x", b"x", {}),
            ("../x", b"x", {}),
            ("files", b"", link),
            ("sources/x", b"", {"type": tarfile.FIFOTYPE}),
            ("env.lock", b"again", {}),
        ):
            rewrite(dict(contents), extra)
            assert repr(extra[0][:100]) in refusal()
        rewrite(contents | {f"files/{'0' * 64}/../../x": b"x"}, listed=True)
        assert "is not a member's name" in refusal()
        for inner in (
            [(f"{out}/x", b"x", {})],
            [("../../x", b"x", {})],
            [("a", b"", link)],
            [("a", b"", link), ("a/x", b"x", {})],
            [("a", b"", {"type": tarfile.LNKTYPE, "linkname": str(out)})],
        ):
            rewrite(contents | {"sources/from-folder": tar(*inner)}, listed=True)
            assert "unusable sources of from-folder" in refusal()
        assert not os.listdir(out) and os.listdir() == ["env.bundle"]

    def test_limits(self, monkeypatch):
        contents = members()
        rewrite(contents | {"env.lock": bytes(5 << 20)}, listed=True)
        assert "over the limit of 4 MB" in refusal()
        rewrite(dict(contents), ("x" * (5 << 20), b"", {}))
        assert "damaged" in refusal()
        monkeypatch.setattr(archive, "MAX_MEMBERS", 10)
        assert "more than 10 files" in refusal()
