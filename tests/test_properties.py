"""Seeded property tests: the lock round-trips, and whatever a parser is given, it reads it or refuses it clearly."""

import io
import json
import random
import re
import string
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import pytest
import tomli_w
import yaml
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from packaging.version import Version

import dsenv
from dsenv.bundle.archive import Archive
from dsenv.cluster.slurm import parse_sinfo
from dsenv.cluster.ssh import parse_hostfile
from dsenv.cluster.survey import parse_answer
from dsenv.fetch.index import parse_page
from dsenv.fetch.settings.load import load_site
from dsenv.inputs.ds_config import ops_to_build
from dsenv.inputs.manifest import find_manifest
from dsenv.inputs.read import read_inputs
from dsenv.lock.diff import compare_all
from dsenv.lock.format.read import parse_lock, parse_locks
from dsenv.lock.format.write import dump_lock, dump_locks
from dsenv.lock.model import BuildRecipe, DirectPackage
from dsenv.machine import readers
from dsenv.masking import redact, tokens_in_package_address, tokens_in_site_address
from dsenv.metadata import elf
from dsenv.metadata.build_facts import read_build_facts
from dsenv.metadata.source_package import read_source_package
from dsenv.metadata.wheel import read_wheel
from dsenv.metadata.wheel_imports import names_used_on_import
from dsenv.model.machine import NODE_NAME, Capability, Driver, Gpu
from dsenv.model.profile import dump_profile, parse_profile
from dsenv.model.requirements import parse_declared
from dsenv.table.load import load_table, shipped_table
from dsenv.util import process
from dsenv.util.text import parse_toml, read_text
from dsenv.util.yaml_text import parse_yaml
from dsenv.workspace.edit.editor import Editor
from dsenv.workspace.edit.project_lists import Section
from tests.support.commands import ROOT, SAMPLES, write
from tests.support.elf import library

quick = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
LOCK = (SAMPLES / "format-1.lock").read_text()
LIBRARY = library("libcudart.so.12", symbols=["a"], archs=["80"])
SYNTAX = [
    *"\"'#:{}[](),&*!|<>=%@`\\/\n\t -?;.0é😀\x85\u2028²",
    "null",
    "true",
    "3.10",
    "9" * 30,
    "..",
    "://",
    "end: true",
]
words = st.lists(st.sampled_from([*SYNTAX, "a", "<<<<<<< "]), min_size=1, max_size=6).map("".join)
values = st.recursive(
    words | st.integers(-1, 10**12) | st.booleans() | st.just(""),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, text):
    """`text` after a few slips of an editor."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(["", *SYNTAX])) + text[at + draw(st.sampled_from([0, 1, 3, 30])) :]
    return text


@st.composite
def mistyped(draw, data):
    """`data` with one value, at any depth, replaced by anything."""
    if not data or not isinstance(data, dict | list) or draw(st.integers(0, 5)) == 5:
        return draw(values)
    key = draw(st.sampled_from(list(data) if isinstance(data, dict) else range(len(data))))
    changed = data.copy()
    changed[key] = draw(mistyped(data[key]))
    return changed


machines = st.builds(
    dsenv.Machine,
    st.just("linux-64"),
    st.integers(17, 42).map(lambda minor: Version(f"2.{minor}")),
    st.builds(Driver, st.sampled_from(["535", "580.95.05", "1000.1"]), st.booleans()),
    st.lists(
        st.builds(
            Gpu,
            st.text("Aa0 .,:()/+-", min_size=1, max_size=8),
            st.builds(Capability, st.integers(1, 99), st.integers(0, 9)),
            st.integers(1, 8),
            st.booleans(),
        ),
        max_size=2,
    ).map(tuple),
    st.lists(st.sampled_from(["a", "n-1", "10.0.0.1", "me@host"]), max_size=2).map(tuple),
)


@quick
@given(st.lists(words, min_size=2, max_size=3), st.lists(machines, min_size=1, max_size=2))
def test_any_lock_round_trips_and_means_the_same_to_other_yaml_readers(texts, target):
    lock = parse_lock(LOCK)
    lock = replace(
        lock,
        target=dsenv.Target(tuple(target)),
        request=replace(lock.request, requirements=texts),
        stack=replace(lock.stack, reasons={texts[0]: texts[1]}),
        direct=(DirectPackage(name="a", path="x" + re.sub(r"[\n\t]", "", texts[1])),),
        recipes=(lock.recipes[0], BuildRecipe("a", ())),
    )
    assert parse_lock(dump_lock(lock)) == lock
    assert yaml.safe_load(dump_lock(lock))["inputs"]["requirements"] == texts


@quick
@given(st.lists(machines, min_size=1, max_size=3))
def test_any_profile_round_trips(given_machines):
    read = parse_profile(dump_profile(given_machines), "profile")
    assert [(one, one.nodes) for one in read] == [(one, one.nodes) for one in given_machines]


@quick
@given(
    st.text(st.sampled_from("ab=1 #\né😀→©Ж中"), min_size=2),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_is_the_same_however_it_was_saved(text, encoding, line_end):
    Path("file").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_text(Path("file"), "file") == text


def read_lock(text):
    lock = parse_lock(text)
    assert parse_lock(dump_lock(lock)) == parse_lock(dump_lock(parse_lock(dump_lock(lock))))
    assert not any(re.search(r"[/\s;$`]|^[-.]", file.file) for file in (*lock.conda, *lock.pypi_files))
    assert not any(re.search(r"[\s;$`]|^[-./]|/\.", file.source) for file in (*lock.conda, *lock.pypi_files))


def read_hostfile(text):
    assert all(re.fullmatch(r"\w[^\s;$`'\"]*", host) for host in parse_hostfile(text, "hostfile"))


def read_sinfo(text):
    for name, node in parse_sinfo(text).items():
        assert re.fullmatch(NODE_NAME, name) and all(re.fullmatch(r"gpu[\w:.+-]*:1", gres) for gres in node.gres)


def read_node(text):
    """Whatever is detected can be stored."""
    machine = parse_answer("n", text, shipped_table()).machine
    assert parse_profile(dump_profile([machine]), "profile") == [machine]


def read_smi(text):
    if reading := readers.read_smi(lambda fields: process.ProcessResult(0, text, ""), "", []):
        assert Driver(reading.driver) and reading.devices


def read_input(name):
    def read(text):
        for other in ("constraints.txt", "more.txt"):
            write(other, sample(f"inputs/{other}"))
        request = read_inputs(dsenv.Request(files=[str(write(name, text))]), Path.cwd(), "linux-64").request
        assert all(requirement.name for requirement in request.limits)

    return read


def read_settings(name):
    def read(text):
        write(Path.home() / name, text)
        with pytest.MonkeyPatch.context() as monkeypatch:
            for variable in ("PIP_CONFIG_FILE", "DSENV_INDEX_URL", "DSENV_CHANNEL_ALIAS"):
                monkeypatch.delenv(variable)
            site = load_site()
        assert all("://" in url or url.startswith("file:") for url in (*site.indexes.values(), *site.channels.values()))

    return read


def read_page(kind):
    def read(text):
        for file in parse_page("https://example.org/simple/a/", text, kind):
            assert re.fullmatch(r"([0-9a-f]{64})?", file.sha256) and "/" not in file.name and file.size >= 0

    return read


def read_log(text):
    assert all(finding.code and finding.message for finding in dsenv.doctor(io.BytesIO(text.encode())).findings)


def read_locks(text):
    """Whatever is read can be written again, and `check` and `diff` can be asked about it."""
    locks = parse_locks(text)
    assert parse_locks(dump_locks(locks)).keys() == locks.keys()
    assert not compare_all(locks, locks, shipped_table())
    assert all(problem.message for lock in locks.values() for problem in dsenv.check(lock))


def read_manifest(text):
    manifest = find_manifest(write("dsenv.toml", text).absolute().parent)
    assert all(isinstance(entry.request, dsenv.Request) for entry in manifest.environments.values())


def read_config(name):
    def read(text):
        assert set(ops_to_build([str(write(name, text))], Path.cwd(), shipped_table(), has_gpu=True)) <= {
            *shipped_table().ops
        }

    return read


def read_source(name):
    def read(text):
        folder = write(f"source/{name}", text).parent
        package = read_source_package(folder)
        assert all(isinstance(text, str) for text in (package.name, *(package.requires or ()), *package.build_requires))
        assert read_build_facts(folder) is not None

    return read


def read_wheel_with(name):
    def read(text):
        with ZipFile(io.BytesIO(), "w") as wheel:
            for path, content in ({"a-1.dist-info/METADATA": "Name: a", "a/__init__.py": ""} | {name: text}).items():
                wheel.writestr(path, content)
            assert all(need is None or need.name for need in map(parse_declared, read_wheel(wheel).requires))
            assert all(isinstance(used, str) for used in names_used_on_import(wheel, "a"))

    return read


def add_and_remove(name):
    def edit(text):
        file = write(name, text)
        write("dsenv.toml", f'requirement = ["{name}"]')
        for method in ("add", "remove"):
            editor = Editor(Path("env.lock"), find_manifest(Path.cwd()), {}, "", ())
            getattr(editor, method)("newcomer", Section())
            with editor.drafts.saving():
                pass
            assert ("newcomer" in file.read_text()) == (method == "add")

    return edit


def sample(name):
    return (SAMPLES / name).read_text()


SMI = "NVIDIA A100-SXM4-80GB, 535.183.01, 8.0, Disabled\nTesla T4, 535.183.01, [N/A], [N/A]\n"
NODE = {
    "system": "Linux x86_64",
    "glibc": "glibc 2.28",
    readers.SMI_QUERIES[0]: SMI,
    f"{readers.SMI_QUERIES[0]} status": "0",
}
FILE = {"filename": "a-1.whl", "url": "../a-1.whl", "hashes": {"sha256": "0" * 64}, "size": 1, "upload-time": "2020"}
CONDA_LOCK = {"version": 1, "metadata": {"channels": [{"url": "conda-forge"}]}, "package": [
    {"name": "python", "version": "3.11.5", "manager": "conda", "platform": "linux-64", "url": "https://example.org/conda-forge/linux-64/python-3.11.5-0.conda"},
    {"name": "torch", "version": "2.4.1", "manager": "pip", "platform": "linux-64", "url": "https://example.org/torch-2.4.1-py3-none-any.whl"},
]}  # fmt: skip
OVERLAY = """format = 1
[torch.linux-64]
"9.0.0" = { cuda = "13.0", archs = "9.0", python = "3.12", glibc = "2.28" }
[rule.own]
reason = "{torch} is not allowed"
source = "site"
when = { torch = "==2.4.*" }
"""
MANIFEST = """python = "3.11"
conda = ["ffmpeg"]
[environments]
ci = { gpu = ["none"], group = ["test"], no-prebuilt = true }
"""
UV_LOCK = """version = 1
requires-python = ">=3.10"
[[package]]
name = "p"
version = "1"
source = { virtual = "." }
dependencies = [{ name = "a", extra = ["x"], marker = "os_name == 'posix'" }, { name = "b" }]
[[package]]
name = "a"
version = "1.0"
source = { registry = "https://example.org/simple" }
[[package]]
name = "b"
source = { git = "https://example.org/b.git?rev=v1#0123abc" }
"""
UV_SOURCES = """[project]
name = "p"
dependencies = ["a", "b @ ${BASE}/b-1-py3-none-any.whl"]
[dependency-groups]
dev = ["c", { include-group = "more" }]
more = ["d"]
[tool.uv]
override-dependencies = ["c>1; python_version < '3.12'"]
sources = { a = [{ index = "corp", marker = "python_version < '3.12'" }, { git = "https://example.org/a", tag = "v1" }] }
"""
SETUP_PY = "import torch\nbase = ['a>1']\nsetup(name='p', install_requires=base + ['b'], extras_require={'x': ['c']}, setup_requires=['d'])\n"
SETUP_CFG = "[metadata]\nname = p\n[options]\npython_requires = >=3.9\ninstall_requires =\n  a>1\n[options.extras_require]\nx = b\n"
SOURCE_PYPROJECT = '[project]\nname = "p"\ndependencies = ["a"]\noptional-dependencies = {x = ["b"]}\n[build-system]\nrequires = ["c"]\n'
DS_CONFIG = {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}, "optimizer": {"type": "Lamb", "params": {"lr": 1}}, "bf16": {"enabled": True}}  # fmt: skip
ACCELERATE = "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n  zero_stage: 3\n  offload_param_device: cpu\n"
YAML, TOML, JSON = (
    (lambda text: yaml.load(text, yaml.BaseLoader), yaml.safe_dump),
    (lambda text: parse_toml(text, "", ""), lambda data: tomli_w.dumps(data if isinstance(data, dict) else {})),
    (json.loads, json.dumps),
)
# Each parser, a text that it reads, and that text's syntax if it has values of several types.
PARSERS = {
    "lock": (read_lock, LOCK, YAML),
    "lock of format 2": (read_locks, sample("format-2.lock"), YAML),
    "lock with environments": (read_locks, sample("format-2-environments.lock"), YAML),
    "manifest": (read_manifest, MANIFEST, TOML),
    "uv.lock": (read_input("uv.lock"), UV_LOCK, TOML),
    "uv's sources": (read_input("pyproject.toml"), UV_SOURCES, TOML),
    "setup.py": (read_input("setup.py"), SETUP_PY, None),
    "setup.cfg": (read_input("setup.cfg"), SETUP_CFG, None),
    "selectors": (read_input("environment.yml"), "dependencies:\n  - a  # [linux and not aarch64]\n  - sel(linux): b\n", None),
    "DeepSpeed config": (read_config("ds.json"), json.dumps(DS_CONFIG), JSON),
    "accelerate": (read_config("accelerate.yaml"), ACCELERATE, YAML),
    "a package's setup.py": (read_source("setup.py"), SETUP_PY, None),
    "a package's pyproject": (read_source("pyproject.toml"), SOURCE_PYPROJECT, TOML),
    "a wheel's metadata": (read_wheel_with("a-1.dist-info/METADATA"), "Name: a\nRequires-Dist: b>1; extra == 'x'\n", None),
    "a wheel's code": (read_wheel_with("a/__init__.py"), "from b import c\ntry:\n    import d.e as f\nexcept OSError:\n    f.g\n", None),
    "editing requirements": (add_and_remove("r.txt"), f"# mine\na>1  # why\nb \\\n  --hash=sha256:{'0' * 64}\n", None),
    "editing pyproject": (add_and_remove("pyproject.toml"), SOURCE_PYPROJECT, TOML),
    "profile": (lambda text: parse_profile(text, "profile"), sample("machine-1.toml"), TOML),
    "cluster profile": (lambda text: parse_profile(text, "profile"), sample("cluster-1.toml"), TOML),
    "table": (lambda text: load_table(write("rows.toml", text)), OVERLAY, TOML),
    "requirements": (read_input("requirements.txt"), sample("inputs/requirements.txt"), None),
    "environment": (read_input("environment.yml"), sample("inputs/environment.yml"), YAML),
    "pyproject": (read_input("pyproject.toml"), sample("inputs/pyproject.toml"), TOML),
    "poetry": (read_input("pyproject.toml"), '[tool.poetry.dependencies]\npython = "^3.10"\ntorch = { version = "~2.4", extras = ["a"] }\n', TOML),
    "conda list": (read_input("list.txt"), "# Name Version Build Channel\npython 3.11.5 h_0 conda-forge\ntorch 2.4.1 pypi_0 pypi\n", None),
    "conda-lock": (read_input("conda-lock.yml"), yaml.safe_dump(CONDA_LOCK), YAML),
    "condarc": (read_settings(".condarc"), "channels: [a, https://example.org/b]\ncustom_channels: {c: https://example.org}\n", YAML),
    "pip.conf": (read_settings(".config/pip/pip.conf"), "[global]\nextra-index-url = https://u:p@example.org:1/simple\n", None),
    "uv.toml": (read_settings(".config/uv/uv.toml"), '[[index]]\nname = "a"\nurl = "https://example.org/simple"\n', TOML),
    "HTML page": (read_page("text/html"), f'<a href="https://example.org/a-1.whl#sha256={"0" * 64}" data-yanked>a</a>', None),
    "JSON page": (read_page("application/vnd.pypi.simple.v1+json"), json.dumps({"files": [FILE]}), JSON),
    "hostfile": (read_hostfile, sample("inputs/hostfile"), None),
    "sinfo": (read_sinfo, "n1|idle|64|515000|gpu:a100:4(S:0-1)|none\nn2|down*|1|1|(null)|Not responding\n", None),
    "node": (read_node, "".join(f"\n==== dsenv {name}\n{text}" for name, text in NODE.items()), None),
    "nvidia-smi": (read_smi, SMI, None),
    "log": (read_log, (ROOT / "tests/cases/nvcc122-torch-cu117/input.txt").read_text()[:1500], None),
}  # fmt: skip
SLOW = ("table", "log", "lock with environments")


@pytest.mark.parametrize("name", PARSERS)
def test_damage_is_read_or_refused_but_never_crashes(name):
    read, text, syntax = PARSERS[name]
    read(text)

    @settings(quick, max_examples=30 if name in SLOW else quick.max_examples)
    @given(damaged(text) | mistyped(syntax[0](text)).map(syntax[1]) if syntax else damaged(text))
    def holds(changed):
        with suppress(dsenv.DsenvError):
            read(changed)

    holds()


@quick
@example(len(LIBRARY), b"x")
@given(st.integers(0, len(LIBRARY)), st.binary(min_size=1, max_size=4))
def test_a_damaged_library_is_read_or_passed_over(at, noise):
    content = LIBRARY[:at] + noise + LIBRARY[at + len(noise) :]
    needed, code = elf.needed_libraries(io.BytesIO(content)), elf.gpu_code(io.BytesIO(content))
    assert all(isinstance(name, str) for name in needed)
    assert len(code.machine_code | code.ptx) <= 1  # the library has one entry, and damage makes no second
    assert len(elf.dynamic_strings(content, is_whole=True)) <= len(content)
    if content[: len(LIBRARY)] == LIBRARY:
        assert "libcudart.so.12" in needed and [str(capability) for capability in code.machine_code] == ["8.0"]


tokens = st.builds(
    lambda seed: "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=32)), st.integers()
)
PLACES = ("https://u:{}@example.org/a", "https://{}@example.org", "http://example.org/{}/simple", "https://example.org/t/{}", "https://example.org/a?b={}&c=d")  # fmt: skip


@quick
@given(tokens, st.sampled_from(PLACES), words, st.sampled_from(" '`)\n"))
def test_a_token_is_masked_wherever_in_an_address_it_stands(token, place, before, after):
    assert token not in redact(f"{before} {place.format(token)}{after}")


@pytest.mark.parametrize(
    "path",
    [
        "repository/pypi3-proxy/simple",
        "api/v4/projects/12345678/packages/pypi/simple",
        "anaconda/cloud/nvidia/label/cuda-11.8.0",
        "THUDM/ChatGLM2-6B/archive/main.zip",
        "Dao-AILab/flash-attention/releases/download/v2.8.3/flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE-cp312-cp312-linux_x86_64.whl",
        "deepspeedai/DeepSpeedExamples/tokenizers/whl/cu118",
    ],
)
def test_an_ordinary_path_has_no_token(path):
    assert tokens_in_package_address(f"https://example.org/{path}") == []
    assert "GLM" in path or tokens_in_site_address(f"https://example.org/{path}") == []


@quick
@given(st.integers(0, 9000), st.binary(min_size=1, max_size=4))
def test_a_damaged_bundle_is_refused_or_still_holds_the_same(at, noise):
    whole = (SAMPLES / "format-1.bundle").read_bytes()
    Path("bundle").write_bytes(whole[:at] + noise + whole[at + len(noise) :])
    with suppress(dsenv.InputError):
        assert Archive(Path("bundle")).text("env.lock") == LOCK


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: " + "[" * 40 + "]" * 40, "nested more than 32 deep"),
        ("a: " + "[" * 100_000, "nest"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 80)),
            "more than 500000 values",
        ),
        ("a: &a [*a]", "alias that is not defined"),
    ],
    ids=["nesting", "deep nesting", "aliases", "cycle"],
)
def test_yaml_past_the_limits_is_refused(text, said):
    with pytest.raises(dsenv.InputError, match=said):
        parse_yaml(text, "file", "bad-input")


def test_a_file_past_the_limits_is_refused():
    with pytest.raises(dsenv.InputError, match="over the limit of 4 MB"):
        dsenv.read_lock("/dev/zero")
    with pytest.raises(dsenv.InputError, match="not valid TOML"):
        parse_profile("a = " + "[" * 100_000, "profile")
