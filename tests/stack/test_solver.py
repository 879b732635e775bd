"""The solver against an exhaustive search, and against the rules written out a second time."""

import random
from dataclasses import replace

import pytest
from packaging.version import Version

import dsenv
from dsenv.model.machine import Capability, Driver, Gpu, Machine, Target
from dsenv.stack.problem import Problem
from dsenv.table.model import RecordedBuild


def brute_force(problem):
    """Every combination in the order of preference, with plain loops: no resolvelib and no narrowing."""
    parts = list(problem.options)
    due = {part: [check for check in problem.checks if max(check.parts, key=parts.index) == part] for part in parts}

    def toolkits(own):
        same_major = [row for row in problem.options["cuda"] if own and row.version.major == own.major]
        newer = sorted((row for row in same_major if row.version > own), key=lambda row: row.version)
        older = sorted((row for row in same_major if row.version < own), key=lambda row: row.version, reverse=True)
        ranked = [row for row in same_major if row.version == own] + sorted(
            newer + older, key=lambda row: not row.conda_forge
        )
        return ranked + [row for row in problem.options["cuda"] if row not in ranked]

    def walk(chosen):
        if len(chosen) == len(parts):
            return chosen
        part = parts[len(chosen)]
        for row in toolkits(chosen["torch"].cuda) if part == "cuda" else problem.options[part]:
            binding = {**chosen, part: row}
            if all(check.holds(binding) for check in due[part]) and (found := walk(binding)):
                return found
        return None

    return walk({})


def random_problem(table, seed):
    dice = random.Random(seed)
    driver = Driver(str(dice.choice(table.branches)))
    gpus = tuple(dice.sample(table.models(), dice.choice([0, 1, 1, 1, 2])))
    platform = dice.choice(["linux-64"] * 5 + ["linux-aarch64"])
    target = Target((Machine(platform, Version(dice.choice(["2.17", "2.28", "2.35"])), driver, gpus),))
    pins = [
        f"torch{dice.choice(['==', '<=', '>='])}{dice.choice(table.torches).release}",
        f"deepspeed{dice.choice(['==', '==', '<=', '>='])}{dice.choice(table.deepspeeds)}",
    ]
    requirements = [pin for pin in pins if dice.random() < 0.6] + dice.choice(
        [[], [], [], ["numpy>=2"], ["pydantic<2"]]
    )
    # Without both pins, an exhaustive search for a toolkit or compiler that does not exist takes too long.
    options = {"python": table.pythons} | (
        {"cuda": table.toolkits, "gxx": table.gxxs} if all("==" in pin and pin in requirements for pin in pins) else {}
    )
    asked = {name: str(dice.choice(rows)) for name, rows in options.items() if dice.random() < 0.3}
    if "python" in asked and not any(pin.startswith("deepspeed==") for pin in requirements):
        del asked["python"]
    return Problem.of(table, target, dsenv.Request(requirements=requirements, **asked))


def test_the_search_agrees_with_brute_force(table):
    answers = []
    for seed in range(300):
        problem = random_problem(table, seed)
        answers.append(problem.any_answer())
        assert answers[-1] == brute_force(problem), f"seed {seed}"
        assert (problem.best_answer() is None) == (answers[-1] is None), f"seed {seed}"
    assert 60 < sum(answer is None for answer in answers) < 240


def test_every_refusal_can_be_put_into_words(table):
    refused = 0
    for seed in range(300, 360):
        problem = random_problem(table, seed)
        if problem.any_answer() is None:
            with pytest.raises(dsenv.NoFitError) as refusal:
                dsenv.plan(problem.target, problem.request)
            assert refusal.value.hint and "{" not in refusal.value.message
            refused += 1
    assert refused > 10


# First nvcc that compiles for each capability, from NVIDIA's release notes.
FIRST_NVCC = {
    "8.6": "11.1",
    "8.9": "11.8",
    "9.0": "11.8",
    "10.0": "12.8",
    "12.0": "12.8",
    "10.3": "12.9",
    "12.1": "12.9",
}
NEWEST_GXX = {
    "11.7": 11,
    "11.8": 11,
    "12.1": 12,
    "12.4": 13,
    "12.6": 13,
    "12.8": 14,
    "12.9": 14,
    "13.0": 15,
    "13.2": 15,
}


@pytest.mark.journey
def test_every_real_pair_of_gpu_and_driver_gets_a_sound_stack(table):
    pairs = 0
    for generation in table.generations:
        for capability in (one for one in generation.models if one >= Capability(3, 7) and not one.is_embedded):
            for branch in (branch for branch in table.branches if generation.runs_on(Driver(str(branch)))):
                platform = "linux-aarch64" if capability == Capability(11, 0) else "linux-64"  # Thor is Arm's alone
                stack = dsenv.plan(dsenv.target(str(capability), driver=str(branch), platform=platform)).stack
                cuda, variant = Version(stack.cuda), stack.torch.partition("+cu")[2]
                context = f"{capability} on {branch}: {stack}"
                assert int(variant[:-1]) == cuda.major, context
                assert branch >= {11: 450, 12: 525, 13: 580}[cuda.major], context
                assert cuda >= Version(FIRST_NVCC.get(str(capability), "11.0")), context
                assert capability >= {11: (3, 5), 12: (5, 0), 13: (7, 5)}[cuda.major], context
                assert any(
                    arch.split(".")[0] == str(capability.major) and Version(arch) <= Version(str(capability))
                    for arch in stack.torch_archs
                ), context
                assert int(stack.gxx) <= NEWEST_GXX[stack.cuda], context
                assert stack.cuda_label.startswith(f"nvidia/label/cuda-{stack.cuda}."), context
                if (platform, stack.torch_index, stack.cuda_channel) == ("linux-64", "pypi", "conda-forge"):
                    assert stack.evidence == "built", context
                pairs += 1
    assert pairs > 200


def plan(gpu, driver, *requirements, glibc=None, **request):
    return dsenv.plan(
        dsenv.target(gpu, driver=driver, glibc=glibc), dsenv.Request(requirements=requirements, **request)
    )


@pytest.mark.parametrize(
    ("gpu", "driver", "pins", "torch", "index", "cuda", "gxx", "caps"),
    [
        ("4090", "535", [], "2.10.0+cu128", "pypi", "12.8", "13", []),
        ("v100", "580", [], "2.10.0+cu128", "pypi", "12.8", "13", []),
        ("1080 ti", "580", [], "2.7.1+cu126", "pypi", "12.6", "13", []),
        ("h100", "520.61.05", [], "2.7.1+cu118", "pytorch", "11.8", "11", []),
        ("k80", "470", [], "2.0.1+cu117", "pypi", "11.7", "11", ["deepspeed<0.15.2", "numpy<2", "setuptools<70"]),
        ("b300", "580", ["torch==2.10.0"], "2.10.0+cu128", "pypi", "12.9", "13", []),
        ("a100", "535", ["torch==2.4.1+cu121"], "2.4.1+cu121", "pypi", "12.1", "12", []),
        ("a100", "535", ["torch==2.4.1+cu118"], "2.4.1+cu118", "pytorch", "11.8", "11", []),
        (
            "4090",
            "535",
            ["torch==1.13.1", "deepspeed==0.9.3"],
            "1.13.1+cu117",
            "pypi",
            "11.8",
            "11",
            ["numpy<2", "pydantic<2", "setuptools<70"],
        ),
        (
            "3090",
            "535",
            ["torch==2.0.0"],
            "2.0.0+cu117",
            "pypi",
            "11.7",
            "11",
            ["deepspeed<0.15.2", "numpy<2", "setuptools<70"],
        ),
        (
            "a100",
            "535",
            ["torch==1.12.0+cu116", "deepspeed==0.6.5"],
            "1.12.0+cu116",
            "pytorch",
            "11.6",
            "10",
            ["numpy<2", "setuptools<70"],
        ),
    ],
)
def test_known_answers(gpu, driver, pins, torch, index, cuda, gxx, caps):
    stack = plan(gpu, driver, *pins).stack
    assert (stack.torch, stack.torch_index, stack.cuda, stack.gxx, list(stack.constraints)) == (
        torch,
        index,
        cuda,
        gxx,
        caps,
    )
    if cuda.startswith("11."):
        assert stack.cuda_channel == stack.cuda_label and stack.evidence == "derived"


def test_the_arch_list_holds_only_what_this_torch_accepts():
    stack = plan("4090", "535", "torch==1.13.1", "deepspeed==0.9.3").stack
    assert stack.arch_list == ("8.6",)
    assert "nvcc 11.7 cannot compile for RTX 4090" in stack.reasons["cuda"]
    assert plan(["v100", "5090"], "575").stack.arch_list == ("7.0", "12.0")


@pytest.mark.parametrize(
    ("gpu", "driver", "pins", "options", "said", "way_out"),
    [
        ("5090", "570", ["torch==2.4.*"], {}, "none of it runs on RTX 5090", '"torch==2.7.0+cu128"'),
        ("a100", "535", ["torch==2.16.0"], {}, "needs driver 580 or newer, not 535", "--driver 580"),
        ("v100", "580", ["torch==2.16.0"], {}, "none of it runs on V100", '"torch==2.14.1+cu126"'),
        ("b200", "570", ["deepspeed==0.15.4"], {}, "misreads the two-digit capability", '"deepspeed==0.16.4"'),
        ("a100", "535", ["torch==2.4.1", "deepspeed==0.12.6"], {}, "elastic agent", '"torch==2.3.1"'),
        (
            "a100",
            "535",
            ["torch==2.1.2"],
            {"python": "3.12"},
            "has wheels for Python 3.8, 3.9, 3.10, 3.11",
            "--python 3.11",
        ),
        ("a100", "535", ["torch==2.8.0"], {"glibc": "2.17"}, "needs glibc 2.28", "--glibc 2.28"),
        ("a100", "535", ["deepspeed==0.14.2", "numpy>=2"], {}, "numpy.BUFSIZE", '"deepspeed==0.14.4"'),
        ("a100", "535", ["deepspeed==0.8.2", "colossalai"], {}, "op_builder", '"deepspeed==0.8.3"'),
        ("a100", "535", ["deepspeed==0.10.3"], {"ops": ["cpu_lion"]}, "has no cpu_lion op", '"deepspeed==0.11.0"'),
        ("a100", "535", ["torch==2.4.1+cpu"], {}, "built without CUDA", '"torch==2.4.1"'),
        ("a100", "535", ["torch==1.8.0"], {}, "nothing that matches torch==1.8.0", '"torch==1.12.0+cu116"'),
        (["p100", "b200"], "575", [], {}, "P100 (6.0) and B200 (10.0)", "a separate lock for"),
        ("5090", "535", [], {}, "need at least branch 570", "--driver 570"),
        ("k80", "535", [], {}, "up to branch 470", "--driver 470"),
        ("k40", "470", [], {}, "none of it runs on K40", "No release"),
        ("a100", "450.51.06", [], {}, "need driver 450.80.02", "--driver 450.80.02"),
    ],
)
def test_a_refusal_names_the_clash_and_the_nearest_request(gpu, driver, pins, options, said, way_out):
    with pytest.raises(dsenv.NoFitError) as refusal:
        plan(gpu, driver, *pins, **options)
    assert said in refusal.value.message
    assert way_out in refusal.value.hint


def test_a_known_defect_keeps_its_package_out():
    assert "op_builder" in plan("a100", "535", "deepspeed==0.8.2").stack.reasons["colossalai<0"]
    assert not plan("a100", "535", "deepspeed==0.8.3").warnings


def test_the_plan_says_why_nothing_newer_fits():
    reasons = "\n".join(plan("4090", "535").not_newer)
    assert "needs driver 580 or newer, not 535" in reasons
    assert "--torch-index pytorch" in reasons
    assert plan("4090", "535", torch_index="pytorch").stack.torch == "2.14.1+cu126"


def test_a_recorded_build_is_preferred_but_does_not_pick_the_python(table):
    versions = {"torch": "2.5.1+cu124", "deepspeed": "0.20.4", "cuda": "12.4", "gxx": "12", "python": "3.11"}
    built = RecordedBuild("linux-64", {part: Version(text) for part, text in versions.items()})
    table = replace(table, builds=(built,))

    def best(**request):
        problem = Problem.of(table, dsenv.target("a100"), dsenv.Request(**request))
        answer = problem.best_answer()
        return str(answer["torch"]), str(answer["python"]), problem.was_built(answer)

    assert best() == ("2.5.1+cu124", "3.11", True)
    assert best(python="3.13") == ("2.5.1+cu124", "3.13", False)
    assert best(cuda_channel="nvidia") == ("2.5.1+cu124", "3.11", False)
    assert best(requirements=["torch>2.6"]) == ("2.10.0+cu128", "3.12", False)


def test_markers_are_judged_for_the_target():
    pins = [
        "torch==2.1.2; python_version < '3.12'",
        "torch==2.4.1; python_version >= '3.12'",
        "torch==1.13.1; sys_platform == 'win32'",
    ]
    assert plan("a100", "535", *pins, python="3.10").stack.torch == "2.1.2+cu121"
    assert plan("a100", "535", *pins, python="3.12").stack.torch == "2.4.1+cu121"


def test_exclude_newer_covers_the_stack():
    stack = plan("a100", "535", exclude_newer="2023-06-30").stack
    assert (stack.torch, stack.deepspeed) == ("2.0.1+cu117", "0.9.5")


def test_no_gpu_needs_no_toolkit():
    stack = plan("none", None).stack
    assert (stack.cuda, stack.cuda_label, list(stack.ops)) == (None, None, ["cpu_adam"])
    with pytest.raises(dsenv.NoFitError, match="cannot build cpu_adam without nvcc"):
        plan("none", None, "deepspeed==0.6.5")


@pytest.mark.parametrize(
    ("gpu", "driver", "index"), [("gh200", "580", "pypi"), ("gb200", "580", "pypi"), ("gh200", "550", "pytorch")]
)
def test_arm_machines(gpu, driver, index):
    stack = dsenv.plan(dsenv.target(gpu, driver=driver)).stack
    assert (stack.torch_index, stack.evidence) == (index, "derived") and "+cu" in stack.torch


def test_a_gpu_newer_than_the_table_is_compiled_for_as_its_relative():
    machine = Machine("linux-64", Version("2.28"), Driver("620"), (Gpu("Next", Capability(10, 9)),))
    found = dsenv.plan(machine)
    assert found.stack.arch_list == ("10.3",) and "newer than the table" in found.warnings[0]
    with pytest.raises(dsenv.NoFitError, match="cannot be told"):
        dsenv.plan(machine, dsenv.Request(requirements=["deepspeed==0.18.9"]))
    with pytest.raises(dsenv.NoFitError) as refusal:
        plan("15.0", "620")
    assert "--table" in refusal.value.hint
