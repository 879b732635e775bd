"""Seeded property tests: the lock round-trips, and whatever a parser is given, it reads it or refuses it clearly."""

import io
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from packaging.version import Version

import dsenv
from dsenv.bundle.archive import Archive
from dsenv.cluster.slurm import parse_sinfo
from dsenv.cluster.ssh import parse_hostfile
from dsenv.cluster.survey import parse_answer
from dsenv.fetch.index import parse_page
from dsenv.fetch.settings import load_site
from dsenv.lock.model import BuildRecipe, DirectPackage
from dsenv.lock.read import parse_lock
from dsenv.lock.write import dump_lock
from dsenv.machine import readers
from dsenv.model.machine import NODE_NAME, Capability, Driver, Gpu
from dsenv.model.profile import dump_profile, parse_profile
from dsenv.project.inputs import read_inputs
from dsenv.table.load import load_table, shipped_table
from dsenv.util import process
from dsenv.util.text import parse_toml, read_text
from dsenv.util.yaml_text import parse_yaml
from tests.support.commands import ROOT, SAMPLES, write

quick = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
LOCK = (SAMPLES / "format-1.lock").read_text()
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
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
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
    if reading := readers.read_smi(lambda fields: process.Result(0, text, ""), "", []):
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
YAML, TOML, JSON = (
    (lambda text: yaml.load(text, yaml.BaseLoader), yaml.safe_dump),
    (lambda text: parse_toml(text, "", ""), lambda data: tomli_w.dumps(data if isinstance(data, dict) else {})),
    (json.loads, json.dumps),
)
# Each parser, a text that it reads, and that text's syntax if it has values of several types.
PARSERS = {
    "lock": (read_lock, LOCK, YAML),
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


@pytest.mark.parametrize("name", PARSERS)
def test_damage_is_read_or_refused_but_never_crashes(name):
    read, text, syntax = PARSERS[name]
    read(text)

    @settings(quick, max_examples=30 if name in ("table", "log") else quick.max_examples)
    @given(damaged(text) | mistyped(syntax[0](text)).map(syntax[1]) if syntax else damaged(text))
    def holds(changed):
        with suppress(dsenv.DsenvError):
            read(changed)

    holds()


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
