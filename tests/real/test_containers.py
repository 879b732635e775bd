"""Both container recipes, built from a real lock on a base that debootstrap makes. A step is trained in each image."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from packaging.version import Version

from dsenv.fetch.conda_install import install_from_conda_forge
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.settings.load import load_site
from tests.support.commands import cli, commit_all, files_with, run, write
from tests.support.packages import Index
from tests.support.server import Server
from tools import debian

pytestmark = [pytest.mark.containers, pytest.mark.registries]

SECRET = "Dummy7Secret9x4Qz"
NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "trainer"
version = "1"
dependencies = ["torch==2.5.1", "in-house"]
"""
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 4096},
}
TRAIN = """
import json, os, re
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29731")
import deepspeed, in_house, torch, trainer
torch.manual_seed(0)
model, batch, losses = torch.nn.Linear(16, 16), torch.randn(4, 16), []
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config="/opt/project/ds.json")
for _ in range(5):
    loss = engine(batch).pow(2).mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
(op,) = set(re.findall(r"/\\S*/cpu_adam\\.so", open("/proc/self/maps").read()))
print("\\nseen:", json.dumps({"losses": losses, "word": trainer.WORD, "op": op}))
"""


@pytest.fixture(scope="module")
def root():
    """A folder that an ordinary user can enter, with a base, a private index, and a project that has been solved."""
    root = Path(tempfile.mkdtemp(prefix="dsenv-containers-"))
    root.chmod(0o755)
    Index(root / "private/simple", root / "private/files", "/files").wheel("in-house", "1.0")
    server = Server(root / "private", password=SECRET)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DSENV_CACHE_DIR", str(root / "cache"))
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("UV_INDEX", f"team={server.url.replace('://', f'://user:{SECRET}@')}/simple")
        files = {"pyproject.toml": PROJECT, "ds.json": json.dumps(CONFIG), "train.py": TRAIN, ".env": SECRET}
        for name, text in (files | {"trainer/__init__.py": "WORD = 'first'", "trainer/.env": SECRET}).items():
            write(root / "project" / name, text)
        monkeypatch.chdir(root / "project")
        try:
            commit_all()
            cli("solve", "--gpu", "a100", "--driver", "550", "-e", ".", "--ds-config", "ds.json", "-o", "env.lock")
            make_base(root / "base")
            yield root
        finally:
            server.close()
            shutil.rmtree(root, ignore_errors=True)


def make_base(base):
    """A bare Debian that trusts the CAs that this machine trusts, as a site's own base image would."""
    shutil.copytree("/usr/local/share/ca-certificates", base / "usr/local/share/ca-certificates")
    run("debootstrap", "--variant=minbase", "--include=ca-certificates", debian.SUITE, base, debian.mirror())
    run("chroot", base, "apt-get", "clean")


def trained(result):
    seen = json.loads(re.search(r"(?m)^seen: (.*)", result.stdout)[1])
    assert seen["losses"][-1] < seen["losses"][0]
    return seen


def another_cpu(root):
    """A folder with the /proc/cpuinfo of a CPU that lacks one of this one's features."""
    write(root / "other/proc/cpuinfo", re.sub(r" (popcnt|crc32)\b", "", Path("/proc/cpuinfo").read_text()))
    return root / "other"


def assert_is_clean(image):
    assert run("grep", "-rlsF", SECRET, image, status=None).stdout == ""
    caches = ("opt/dsenv-cache", "root/.cache", "root/.triton", "var/cache/apt/archives/*.deb", "tmp/dsenv*")
    assert [path for pattern in caches for path in image.glob(pattern)] == []


def test_the_dockerfile(root):
    buildah = ("buildah", "--root", root / "storage", "--runroot", root / "run", "--storage-driver", "overlay")

    def build():
        options = ("--pull-never", "--isolation", "chroot", "--layers", "--format", "docker", "--tag", "train")
        said = run(*buildah, "bud", *options, "--secret", f"id=dsenv,src={secret}", ".").stdout
        return said, run(*buildah, "from", "--pull-never", "train").stdout.strip()

    def train(container, *options):
        entrypoint = json.loads(run(*buildah, "inspect", container).stdout)["Docker"]["config"]["Entrypoint"]
        command = (*entrypoint, "python", "train.py")
        return trained(run("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *buildah, "run",
                           "--isolation", "chroot", *options, container, "--", *command))  # fmt: skip

    empty = run(*buildah, "from", "scratch").stdout.strip()
    run(*buildah, "add", empty, root / "base", "/")
    run(*buildah, "commit", "--rm", empty, "base")
    secret = write(root / "secret", f"UV_INDEX={os.environ['UV_INDEX']}\n")
    said = cli("export", "-f", "dockerfile", "--base-image", "localhost/base", "-o", "Dockerfile").stderr
    assert "Give the build UV_INDEX as a secret" in said
    try:
        said, container = build()
        assert re.search(r"(?m)^Passed: .*training", said), said
        here = train(container)
        assert_is_clean(Path(run(*buildah, "mount", container).stdout.strip()))
        assert SECRET not in run(*buildah, "inspect", "--type", "image", "train").stdout

        there = train(container, "--volume", f"{another_cpu(root)}:/other", "--env", "DSENV_SYSTEM_ROOT=/other")
        assert there["op"] != here["op"]
        image = Path(run(*buildah, "mount", container).stdout.strip())
        assert "cpu_adam_impl.o" in (image / there["op"][1:]).with_name(".ninja_log").read_text()  # it was compiled

        write("trainer/__init__.py", "WORD = 'second'")
        cli("export", "-f", "dockerfile", "--base-image", "localhost/base", "-o", "Dockerfile")
        said, container = build()
        assert re.search(r"--layer packages.*\n--> Using cache", said) and train(container)["word"] == "second"
    finally:
        subprocess.run([*buildah, "rm", "--all"], capture_output=True)
        subprocess.run([*buildah, "rmi", "--all", "--force"], capture_output=True)
        subprocess.run(["umount", root / "storage/overlay"], capture_output=True)


def test_the_apptainer_recipe(root):
    install_from_conda_forge(DownloadCache(load_site()), "linux-64", ["apptainer"], Version("2.28"), root / "tools")
    work = root / "apptainer"
    work.mkdir()
    # apt cannot install as a user who has no range of ids of their own.
    run("cp", "-a", root / "base", work / "base")
    run("chroot", work / "base", "sh", "-c", "apt-get update && apt-get install -y python3-venv && apt-get clean")
    run("find", work / "base/dev", "-mindepth", "1", "-delete")  # nor can that user make devices
    cli("export", "-f", "apptainer", "--base-image", work / "base", "-o", work / "env.def")
    assert not files_with(SECRET, work / "env.def.files")
    run("chown", "-R", "65534:65534", work)
    path = f"PATH={root}/tools/bin:/usr/sbin:/usr/bin:/bin"
    variables = (path, f"HOME={work}", f"APPTAINER_TMPDIR={work}", f"APPTAINERENV_UV_INDEX={os.environ['UV_INDEX']}")
    build = ("apptainer", "build", "--fakeroot", "--mksquashfs-args", "-comp lz4", "env.sif", "env.def")
    run(*NOBODY, "env", "-i", *variables, *build, cwd=work)

    def in_image(*command, options=()):
        start = ("env", "-i", path, "apptainer", "run", "--userns", "--no-home", "--pwd", "/opt/project", *options)
        return run(
            *start, "--env", "DSENV_CACHE_DIR=/cache", "--bind", f"{root}/cache:/cache", work / "env.sif", *command
        )

    assert trained(in_image("python", "train.py"))["losses"]
    other = ("--bind", f"{another_cpu(root)}:/other", "--env", "DSENV_SYSTEM_ROOT=/other")
    there = Path(trained(in_image("python", "train.py", options=other))["op"])
    assert "cpu_adam_impl.o" in (root / str(there)[1:]).with_name(".ninja_log").read_text()
    look = f"grep -rlsF {SECRET} /opt /etc /root /.singularity.d; ls -d /opt/dsenv-cache; true"
    assert in_image("sh", "-c", look).stdout == ""
