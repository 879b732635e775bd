"""The files that users already have. Nothing here needs a registry."""

import codecs
import random
from pathlib import Path

import pytest

import dsenv
from dsenv.inputs.read import read_inputs
from tests.support.commands import SAMPLES, cli, write

INPUTS = SAMPLES / "inputs"


def read(name, text=None, **options):
    if text is not None:
        write(name, text)
    return read_inputs(dsenv.Request(files=[str(name)], **options), Path.cwd(), "linux-64")


def test_requirements_txt():
    inputs = read(INPUTS / "requirements.txt")
    assert inputs.request.requirements == (
        "torch==2.1.2",
        'deepspeed[autotuning]==0.12.6; sys_platform == "linux"',
        "pyyaml>=6.0",
        "peft @ git+https://example.org/peft.git@c612628",
        "trl @ git+https://example.org/trl.git#subdirectory=src",
        "tqdm",
    )
    assert inputs.request.constraints == ("numpy<1.26",) and inputs.request.torch_variant == "cu118"
    assert list(inputs.site.indexes.values()) == ["https://example.org/gptq/whl/cu118/"]
    integrity = inputs.site.integrity
    assert integrity.hashes == {"pyyaml": {"0" * 64}} and integrity.why_no_wheel("tqdm").endswith("requirements.txt:12")
    assert not inputs.warnings


def test_environment_yml():
    inputs = read(INPUTS / "environment.yml")
    request = inputs.request
    assert request.requirements == ("torch==2.5.*", "pip", "deepspeed==0.14.5", "tqdm")
    assert (request.python, request.gxx, request.torch_variant) == ("==3.10.*", "==12.*", "cu124")
    assert request.conda == ("openmm", "setuptools 59.5.0.*", "bioconda::hmmer ==3.3.2") and request.channels == (
        "bioconda",
    )
    assert any("environment.yml:5: the channel pytorch" in warning for warning in inputs.warnings)
    assert any("environment.yml:8: left out" in warning and "cuda" in warning for warning in inputs.warnings)


def test_pyproject_with_extras_groups_and_uv_sources():
    plain = read(INPUTS / "pyproject.toml")
    assert plain.request.requirements == ("torch>=2.4", "olmo @ git+https://example.org/olmo.git@v2")
    assert plain.request.torch_variant == "" and "pass --extra train" in plain.warnings[0]
    full = read(INPUTS / "pyproject.toml", extras=["ALL"], groups=["dev"]).request
    assert set(full.requirements) - set(plain.request.requirements) == {"deepspeed==0.16.9", "ruff", "in-house"}
    assert (full.python, full.torch_variant, full.pinned_indexes) == (">=3.10,<3.12", "cu126", ("in-house=corp",))
    with pytest.raises(dsenv.InputError, match="extra 'trian'"):
        read(INPUTS / "pyproject.toml", extras=["trian"])


def test_poetry():
    text = '[tool.poetry.dependencies]\npython = "~3.11"\ntorch = "^2.1"\ndeepspeed = {version = "^0.12.3", extras = ["inf"]}\nrich = "13.0"\n'
    request = read("pyproject.toml", text).request
    assert request.requirements == ("torch<3,>=2.1", "deepspeed[inf]<0.13,>=0.12.3", "rich==13.0")
    assert request.python == ">=3.11,<3.12"


@pytest.mark.parametrize(
    "text",
    [
        "# packages in environment at /opt/env:\n#\n# Name  Version  Build  Channel\n"
        "cudatoolkit 11.3.1 h2bc3f7f_2\ndeepspeed  0.9.3  pypi_0  pypi\nlibffi 3.4.4 h6a678d5_0\nmatplotlib-base 3.7.1 py310h1128e8f_1\n"
        "python 3.10.13 h955ad1f_0\npytorch 1.13.1 py3.10_cuda11.7_cudnn8.5.0_0 pytorch\n",
        "deepspeed=0.9.3=pypi_0\nlibffi=3.4.4=h6a678d5_0\nmatplotlib-base=3.7.1=py310h1128e8f_1\npython=3.10.13=h955ad1f_0\n"
        "pytorch=1.13.1=py3.10_cuda11.7_cudnn8.5.0_0\n",
    ],
)
def test_conda_list(text):
    inputs = read("list.txt", text)
    assert inputs.request.requirements == ("deepspeed==0.9.3", "matplotlib==3.7.1", "torch==1.13.1")
    assert (inputs.request.python, inputs.request.torch_variant, inputs.request.conda) == ("==3.10.*", "cu117", ())
    assert "libffi" in "".join(inputs.warnings)


def test_pip_freeze_and_pip_list():
    frozen = read(
        "freeze.txt", "Torch==2.0.1+cu118\ncertifi @ file:///croot/certifi_1/work/certifi\npkg_resources==0.0.0\n"
    )
    assert frozen.request.requirements == ("torch==2.0.1+cu118", "certifi")
    assert [warning[:12] for warning in frozen.warnings] == ["freeze.txt:2", "freeze.txt:3"]
    assert read("list.txt", "Package Version\n------- -------\ntorch   2.0.1\n").request.requirements == (
        "torch==2.0.1",
    )


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "code page": lambda text: ("# café\n" + text).encode("cp1252"),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("name", ["requirements.txt", "environment.yml", "pyproject.toml"])
@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved(name, way):
    for sample in INPUTS.iterdir():
        Path(sample.name).write_bytes(SAVED[way](sample.read_text()))
    saved, clean = read(name), read(INPUTS / name)
    assert (saved.request, saved.digest) == (clean.request, clean.digest)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("r.txt", "torch\n\nnumpy=1.2\n", "r.txt:3: 'numpy=1.2' is not a requirement"),
        ("r.txt", "torch\n--frobnicate\n", "r.txt:2: --frobnicate is not an option"),
        ("r.txt", "-r missing.txt\n", "r.txt:1: Cannot read the input file missing.txt"),
        ("r.txt", "-r r.txt\n", "r.txt:1: including r.txt leads in a circle"),
        ("r.txt", "./nowhere\n", "r.txt:1: there is no package at"),
        ("r.txt", "hg+https://example.org/a\n", "r.txt:1: .* is not in git"),
        ("r.txt", "-i https://example.org/pytorch/whl/rocm6.1\n", "r.txt:1: .* does not support"),
        (
            "r.txt",
            "-i https://example.org/pytorch/whl/cu118\n-f https://example.org/pytorch/whl/cu121\n",
            r"cu118 \(r.txt:1\) and cu121 \(r.txt:2\)",
        ),
        ("r.txt", "a\0b", "not a text file"),
        ("e.yml", "dependencies:\n  - a\n - b\n", "e.yml:3: is not valid YAML"),
        ("e.yml", "dependencies:\n  - pip:\n    - a=1\n", "e.yml:3: 'a=1'"),
        ("e.yml", "name: x\n", "has no `dependencies`"),
        ("e.yml", "dependencies: " + "[" * 99, "nested more than"),
        (
            "e.yml",
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases are expanded",
        ),
        ("pyproject.toml", '[project]\ndependencies = [\n"a",\n"b b",\n]\n', "pyproject.toml:4: 'b b'"),
        ("pyproject.toml", "[project]\ndependencies = 3\n", "project.dependencies: must be a list"),
    ],
)
def test_what_cannot_be_honoured_is_named_with_file_and_line(name, text, said):
    with pytest.raises(dsenv.InputError, match=said):
        read(name, text)


def test_default_sources_only_names_what_it_leaves_out():
    inputs = read(INPUTS / "requirements.txt", default_sources_only=True)
    assert not inputs.request.indexes and not any("@" in text for text in inputs.request.requirements)
    assert sum("left out" in warning for warning in inputs.warnings) == 3


def test_the_digest_follows_meaning_only(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    digest = read("r.txt", "torch==2.4.1\na @ git+https://${TOKEN}@example.org/a\n").digest
    assert read("r.txt", "# why\nA@git+https://example.org/a\n\nTorch == 2.4.1\n").digest == digest
    assert read("r.txt", "torch==2.4.0\na @ git+https://example.org/a\n").digest != digest


def test_a_token_in_an_indexs_path_changes_neither_alias_nor_digest(monkeypatch):
    unset = read("r.txt", "--extra-index-url https://example.org/${TOKEN}/acme/\n")
    monkeypatch.setenv("TOKEN", "secret")
    inputs = read("r.txt")
    assert (inputs.request, inputs.digest) == (unset.request, unset.digest)
    assert list(inputs.site.indexes.values()) == ["https://example.org/secret/acme/"]
    with pytest.raises(dsenv.InputError, match="would be written into the lock"):
        read("r.txt", "a @ https://example.org/${TOKEN}/a-1-py3-none-any.whl\n")


@pytest.mark.parametrize(
    ("path", "variant"),
    [
        ("pytorch/whl/cu118/", "cu118"),
        ("pytorch-wheels/cu121", "cu121"),
        ("pytorch-team/simple", ""),
        ("whl/cu124/torch2.6/", ""),
    ],
)
def test_only_the_pytorch_index_is_taken_for_it(path, variant):
    request = read("r.txt", f"--extra-index-url https://example.org/{path}\n").request
    assert (request.torch_variant, len(request.indexes)) == (variant, 0 if variant else 1)


def test_ranges_builds_and_brackets_in_conda_terms():
    specs = ["cuda-nvcc>=12.1", "gxx_linux-64<12", "cudatoolkit=11.8", "pytorch-cuda=12.1", "numpy[version='>=1.2']"]
    inputs = read("e.yml", "dependencies:\n" + "".join(f"  - {spec}\n" for spec in specs))
    assert (inputs.request.cuda, inputs.request.gxx, inputs.request.torch_variant) == (">=12.1", "<12", "cu121")
    assert inputs.request.conda == ("numpy >=1.2",) and "cudatoolkit" in inputs.warnings[0]
    assert read("e.yml", "dependencies:\n  - pytorch=2.1.2=*cpu*\n").request.torch_variant == "cpu"


def test_poetrys_markers_lists_and_sources():
    text = """[tool.poetry.dependencies]
        pywin32 = { version = "*", platform = "win32" }
        numpy = [{ version = "1.24.4", python = "<3.9" }, { version = "^2", python = "^3.9" }]
        [[tool.poetry.source]]
        name = "corp"
        url = "https://example.org/simple"
    """
    request = read("pyproject.toml", text).request
    assert request.indexes == ("corp",)
    assert request.requirements == (
        'pywin32; sys_platform == "win32"',
        'numpy==1.24.4; python_full_version < "3.9"',
        'numpy<3,>=2; python_full_version >= "3.9" and python_full_version < "4"',
    )


def test_a_plan_from_a_file_needs_no_network_for_the_stack_alone():
    write("r.txt", "--index-url https://example.org/pytorch/whl/cu118\ntorch==2.0.1\ndeepspeed\n")
    assert "2.0.1+cu118" in cli("plan", "--gpu", "a100", "-r", "r.txt").stdout


@pytest.mark.parametrize("name", ["requirements.txt", "environment.yml", "pyproject.toml"])
def test_damaged_files_are_read_or_refused_but_never_crash(name):
    for sample in INPUTS.iterdir():
        write(sample.name, sample.read_text())
    dice, text, refused = random.Random(name), (INPUTS / name).read_text(), 0
    for _ in range(250):
        at = dice.randrange(len(text))
        damaged = (
            text[:at]
            + dice.choice(["", "[", "]", "=", "@", ":", "\n", "-", '"', "é", "{", " ", ";", "*"])
            + text[at + dice.randrange(4) :]
        )
        try:
            assert read(name, damaged).request.limits is not None
        except dsenv.InputError:
            refused += 1
    assert 10 < refused < 240


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("requirements.txt", "2caecfcd0e3cdf8498b02aef95a758a37423cc652560c2d69dd9303830748c12"),
        ("environment.yml", "04cb79bfea660c0d726fc77976dc25ab41a793bcec17ead027aa0a5aaef18129"),
        ("pyproject.toml", "8741480b56275ef2ed4d7459414f94e6207517b09c79a16419f3da1de92e0106"),
    ],
)
def test_the_digests_in_released_locks_still_hold(name, digest, monkeypatch):
    monkeypatch.chdir(INPUTS)
    assert read(name).digest == digest


@pytest.mark.parametrize(
    ("groups", "said"),
    [
        ('a = [{include-group = "b"}]\nb = [{include-group = "a"}]', "(?i)cyclic"),
        ('a = [{include-group = "gone"}]', "gone"),
        ('a = ["b b"]', "dependency-groups.a"),
    ],
)
def test_a_broken_dependency_group_is_refused(groups, said):
    with pytest.raises(dsenv.InputError, match=said):
        read("pyproject.toml", f"[dependency-groups]\n{groups}\n", groups=["a"])
