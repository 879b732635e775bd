"""Change each field of a lock in turn. `diff` must show the change, and `check` must object to it.

The fields come from the classes themselves, so a new one fails here until it has a mutation.
"""

import re
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest
from packaging.version import Version

import dsenv
from dsenv.cli.render.diff import markdown_lines, text_lines
from dsenv.lock.diff import compare_all
from dsenv.lock.format.read import parse_lock
from dsenv.lock.format.write import dump_lock
from dsenv.model.hold import HeldBack
from dsenv.model.machine import Capability, Driver
from tests.support.commands import run, write
from tests.support.packages import source_tree

pytestmark = pytest.mark.journey

OTHER_HASH = "0123456789abcdef" * 4


def other_last_digit(text):
    return text[:-1] + ("1" if text[-1:] != "1" else "2") if text else OTHER_HASH


def other_release(name):
    return re.sub(r"-\d[^-]*?(?=-|\.tar\.gz)", "-77.0", name, count=1)


def add(*entries):
    return lambda value: (*value, *entries)


def flip(value):
    return not value


def words(value):
    return f"{value} and more"


# How to change each field: with a new value, or with a function of the old one.
MUTATIONS = {
    "Lock.inputs_digest": other_last_digit,
    "Lock.min_glibc": "2.17",
    "Lock.held_back": add(HeldBack("plain", "9.0", "glibc", "2.39")),
    "Lock.faults": add(("some-rule", "it may go wrong")),
    "Lock.format": 1,
    "Machine.platform": "linux-aarch64",
    "Machine.glibc": Version("2.17"),
    "Machine.driver": Driver("470"),
    "Gpu.name": "Another",
    "Gpu.capability": Capability(7, 0),
    "Gpu.count": 4,
    "Gpu.mig": flip,
    "Request.requirements": add("tool"),
    "Request.editables": add("./copied"),
    "Request.constraints": add("plain<0.1"),
    "Request.overrides": add("plain<0.1"),
    "Request.conda": add("libaio"),
    "Request.channels": (),
    "Request.indexes": add("another"),
    "Request.pinned_indexes": add("other=corp"),
    "Request.files": (),
    "Request.constraint_files": add("missing.txt"),
    "Request.extras": add("missing"),
    "Request.groups": add("missing"),
    "Request.ops": add("async_io"),
    "Request.ds_configs": add("missing.json"),
    "Request.skip_imports": add("plain"),
    "Request.entries": add("train.py"),
    "Request.notes": add("README.md"),
    "Request.as_of": "2020-01-01",
    "Lock.imports": add("plain"),
    "Request.accept": add("some-rule"),
    "Request.find_links": add("wheels"),
    "Request.use_site": add("mpi"),
    "Request.python": "3.8",
    "Request.cuda": "11.8",
    "Request.gxx": "9",
    "Request.torch_variant": "cpu",
    "Request.torch_index": "pytorch",
    "Request.cuda_channel": "nvidia",
    "Request.cuda_home": "/opt/cuda",
    "Request.exclude_newer": "2020-01-01",
    "Request.default_sources_only": flip,
    "Request.no_prebuilt": flip,
    "Stack.python": "3.8",
    "Stack.torch": lambda torch: torch.partition("+")[0] + "+cu118",
    "Stack.torch_index": "pytorch",
    "Stack.cuda": "12.0",
    "Stack.cuda_label": "nvidia/label/cuda-11.8.0",
    "Stack.cuda_channel": "bioconda",
    "Stack.gxx": "9",
    "Stack.deepspeed": "0.9.3",
    "Stack.evidence": "built",
    "Stack.min_driver": "470",
    "Stack.torch_archs": add("6.1"),
    "Stack.arch_list": ("7.0",),
    "Stack.ops": lambda ops: {**ops, "cpu_adam": "FusedAdamBuilder"},
    "Stack.reasons": lambda reasons: {**reasons, "torch": "another reason"},
    "Added.requirement": lambda text: re.match(r"[\w-]+", text)[0] + "<0.1",
    "Added.reason": words,
    "Added.by": "fix",
    "Added.because_of": add("plain"),
    "Added.install": flip,
    "Added.rule": "some-rule",
    "Added.cause": "driver",
    "CondaFile.channel": "mine",
    "CondaFile.subdir": "noarch",
    "CondaFile.file": other_release,
    "CondaFile.sha256": other_last_digit,
    "PypiFile.index": lambda index: "pypi" if index == "corp" else "corp",
    "PypiFile.file": other_release,
    "PypiFile.sha256": other_last_digit,
    "Links.asked": lambda asked: () if asked else ("pip",),
    "Links.needs": lambda needs: needs[1:] if needs else ("absent",),
    "Links.native": add("hmmer"),
    "DirectPackage.name": "another",
    "DirectPackage.version": lambda version: version and "77.0",
    "DirectPackage.git": lambda git: git and git + "/.git",
    "DirectPackage.ref": "another",
    "DirectPackage.commit": lambda commit: commit and other_last_digit(commit),
    "DirectPackage.url": lambda url: url.replace("/files/", "/files/./"),
    "DirectPackage.path": lambda path: path and "../project/elsewhere",
    "DirectPackage.sha256": other_last_digit,
    "DirectPackage.subdirectory": "inner",
    "DirectPackage.editable": flip,
    "BuildRecipe.package": "plain",
    "BuildRecipe.with_environment": flip,
    "BuildRecipe.requires": add("absent"),
    "BuildRecipe.backend_asks": add("absent"),
    "BuildRecipe.uses": add("pip"),
    "BuildRecipe.archs": add("7.0"),
    "BuildRecipe.minutes": 99,
}
NOT_IN_THE_TEXT = {
    "Lock.name",
    "Lock.released",
    "Target.assumptions",
    "Target.assumed",
    "Machine.nodes",
}
# Words and choices that nothing can contradict. docs/how-to/review.md tells reviewers to read them in the diff.
ONLY_IN_THE_DIFF = {
    *(
        "Lock.held_back",
        "Lock.faults",
        "Request.accept",
        "Lock.format",
        "Gpu.name",
        "Gpu.count",
        "Gpu.mig",
        "Stack.reasons",
    ),
    *("Request.notes", "Request.as_of", "Lock.imports"),
    *("Request.skip_imports", "Request.find_links", "Request.use_site", "Request.no_prebuilt"),
    *(
        "Added.reason",
        "Added.by",
        "Added.because_of",
        "Added.install",
        "Added.rule",
        "Added.cause",
        "Stack.added (one less)",
    ),
    *("BuildRecipe.requires", "BuildRecipe.uses", "BuildRecipe.archs", "BuildRecipe.minutes"),
}


def mutants(thing):
    """Yield each field's name, with `thing` after one change to that field, at any depth and in every entry."""
    for field in fields(thing):
        name, value = f"{type(thing).__name__}.{field.name}", getattr(thing, field.name)
        if name in MUTATIONS:
            how = MUTATIONS[name]
            changed = [(name, how(value) if callable(how) else how)]
        elif name in NOT_IN_THE_TEXT:
            changed = []
        elif is_dataclass(value):
            changed = list(mutants(value))
        else:
            assert isinstance(value, tuple) and all(map(is_dataclass, value)), f"{name} has no mutation"
            changed = [(f"{name} (one less)", value[:at] + value[at + 1 :]) for at in range(len(value))]
            for at, entry in enumerate(value):
                changed += [(inner, (*value[:at], new, *value[at + 1 :])) for inner, new in mutants(entry)]
        for inner, new in changed:
            try:
                yield inner, replace(thing, **{field.name: new})
            except dsenv.InputError:  # a target without a machine
                continue


def readable_mutants(lock):
    """Return the mutants that the reader lets through, and the names of all. It refuses the others outright."""
    text, found, names = dump_lock(lock), [], set()
    for name, mutant in mutants(lock):
        names.add(name)
        try:
            if dump_lock(mutant) != text:
                found.append((name, parse_lock(dump_lock(mutant))))
        except dsenv.InputError:
            continue
    return found, names


@pytest.fixture
def lock(solve, mirror):
    """A lock with one of everything."""
    for name in ("copied", "cloned"):
        for path, text in source_tree(name, "1.0", ["plain"]).items():
            write(Path(name, path), text)
    git = ("git", "-c", "user.name=a", "-c", "user.email=a@example.org")
    for command in (("init", "-b", "main"), ("add", "."), ("commit", "-m", "a")):
        run(*git, *command, cwd="cloned")
    lines = [
        f"--extra-index-url {mirror.url}/private/simple",
        f"ancient @ {mirror.url}/pypi/files/ancient-1.0-py3-none-any.whl",
        f"cloned @ git+{Path('cloned').absolute().as_uri()}@main",
        *("./copied", "in-house", "other[more]", "kernels", "torch==2.1.2", "deepspeed==0.13.1"),
    ]
    write("requirements.txt", "\n".join(lines))
    return solve(files=["requirements.txt"], conda=["kalign"], channels=["bioconda"])


def test_diff_shows_a_change_to_any_field(lock, table):
    found, names = readable_mutants(lock)
    assert names >= MUTATIONS.keys() and len(found) > 300
    for name, mutant in found:
        for old, new in ((lock, mutant), (mutant, lock)):
            difference = compare_all({"": old}, {"": new}, table)
            assert difference.sections, name
        assert list(text_lines(difference)) and list(markdown_lines(difference))
        assert compare_all({"a": lock, "b": lock}, {"a": lock, "b": mutant}, table).sections, name
        if name.split(".")[1] in ("channel", "index", "git", "url", "path"):
            assert any("now comes from" in headline for headline in difference.headlines), name
    assert not compare_all({"": lock}, {"": parse_lock(dump_lock(lock))}, table)


def test_check_objects_to_a_change_to_any_field(lock, mirror):
    site = dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    assert lock.stack.evidence == "derived" and dsenv.check(lock, online=True, site=site) == []
    passed, tried_online = set(), set()
    for name, mutant in readable_mutants(lock)[0]:
        if name in ONLY_IN_THE_DIFF or dsenv.check(mutant):
            continue
        changed = set(dump_lock(mutant).splitlines()) ^ set(dump_lock(lock).splitlines())
        kind = (name, *sorted({(len(line) - len(line.lstrip()), ".whl" in line, ".bz2" in line) for line in changed}))
        if kind in tried_online:  # one of each kind, as this is slow
            continue
        tried_online.add(kind)
        try:
            if not dsenv.check(mutant, online=True, site=site):
                passed.add((name, *sorted(changed)))
        except dsenv.DsenvError:
            continue
    assert not passed, "\n".join(map(str, passed))
    assert len(tried_online) > 5
