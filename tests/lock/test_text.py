"""The lock's text: it round-trips, and a damaged or hostile one is refused."""

from dataclasses import asdict, dataclass, replace

import pytest

import dsenv
from dsenv.lock.format.read import parse_lock
from dsenv.lock.format.write import dump_lock
from tests.support.commands import ROOT, SAMPLES

TEXT = (SAMPLES / "format-1.lock").read_text()


def test_format_1_opens_whole():
    lock = parse_lock(TEXT)
    assert dump_lock(lock) == TEXT
    assert str(lock.stack) == "torch 2.7.1+cu118, DeepSpeed 0.20.3, nvcc 11.8, g++ 11, Python 3.10"
    assert (len(lock.conda), len(lock.pypi), len(lock.direct), len(lock.recipes)) == (3, 4, 3, 3)
    assert lock.request.files == ("requirements.txt",) and lock.direct[1].editable and lock.recipes[1].with_environment


@pytest.mark.parametrize("path", sorted(ROOT.glob("envs/*.lock")), ids=lambda path: path.name)
def test_the_example_locks_are_sound_and_short(path):
    assert dsenv.check(path) == []
    assert len(path.read_text().splitlines()) < 250 and "://" not in path.read_text()


def test_a_lock_cut_anywhere_is_refused():
    for end in range(0, len(TEXT.rstrip()), 7):
        with pytest.raises(dsenv.InputError, match=r"is empty|not a dsenv lock|cut short"):
            parse_lock(TEXT[:end])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("format: 1", "format: 4\nnew: thing", "has format 4"),
        ("stack:", "<<<<<<< HEAD\nstack:", "merge conflict"),
        ("  evidence:", "  python: x\n  evidence:", "repeats the key 'python'"),
        ("python-3.10.5", "../../python-3.10.5", "is not a conda package's file name"),
        ("conda-forge/linux-64", "../../etc/linux-64", "is not a channel name"),
        ("conda-forge/linux-64", '"https://example.org/linux-64"', "is not a channel name"),
        ("numpy-1.25.0", "--index-url=x-1.25.0", "is not a wheel's or sdist's file name"),
        ("CPUAdamBuilder", '"os.system"', "is not a builder"),
        ('arch_list: ["8.0"]', 'arch_list: ["8.0; rm -rf"]', "is not a compute capability"),
        ("https://example.org/peft.git", "ext::sh -c id", "is not a git address"),
        ("https://example.org/peft.git", "https://me:secret@example.org/peft.git", "without credentials"),
        ('git: "https://example.org/peft.git"', "url: https://example.org/..%2F..%2Fa.whl", "package's file name"),
        ("subdirectory: src", "subdirectory: src/../../..", "is not a folder inside"),
        ("name: A100", 'name: "A100\\nRUN id"', "is not a GPU name"),
        ('deepspeed: "0.20.3"', 'deepspeed: "0.20.2"', "says deepspeed 0.20.2, but its file is 0.20.3"),
        ("torch-2.7.1+cu118", "torch-2.7.1+cpu", "but its file is 2.7.1[+]cpu"),
        ("in_house-1.0", "numpy-1.0", "lists numpy 2 times"),
        ("  deepspeed:\n    tools", "  other:\n    tools", "no tools to build deepspeed"),
    ],
)
def test_refusals_name_the_cause(old, new, said):
    assert old in TEXT
    with pytest.raises(dsenv.InputError, match=said) as refusal:
        parse_lock(TEXT.replace(old, new))
    assert "secret" not in refusal.value.message


def test_a_new_field_of_request_does_not_reach_the_format():
    @dataclass(frozen=True, kw_only=True)
    class LaterRequest(dsenv.Request):
        colour: str = "red"

    lock = parse_lock(TEXT)
    later = LaterRequest(**asdict(lock.request))
    assert dump_lock(replace(lock, request=later)) == TEXT


def test_the_sample_of_format_2_opens_whole():
    lock = dsenv.read_lock(SAMPLES / "format-2.lock")
    assert dump_lock(lock) == (SAMPLES / "format-2.lock").read_text()
    [fix] = [added for added in lock.stack.added if added.by == "fix"]
    assert (fix.requirement, fix.install, fix.because_of) == ("rich", True, ("trl",))
    [accelerate] = [file for file in lock.pypi if file.name == "accelerate"]
    assert accelerate.links.asked == ("accelerate==0.32.1",) and "psutil" in accelerate.links.needs
