"""Faults between Python packages, errors that are none of the environment, and advice that works."""

import io
import random
import re
import shlex

import pytest
from packaging.requirements import Requirement

import dsenv
from dsenv.cli.render import diagnosis as render_diagnosis
from dsenv.diagnose.logs.signatures import known_patterns
from dsenv.stack.choose import choose
from dsenv.stack.describe import make_plan
from tests.diagnose.test_logs import CASES, findings

SITE = "/env/lib/python3.11/site-packages"


def traceback(error, *frames):
    """Each frame is a path, with its function after a space if it has one. A relative path is in site-packages."""
    lines = ["Traceback (most recent call last):"]
    for frame in frames:
        path, _, function = frame.partition(" ")
        lines += [
            f'  File "{path if path[0] == "/" else f"{SITE}/{path}"}", line 7, in {function or "<module>"}',
            "    code()",
        ]
    return "\n".join([*lines, error, ""])


def known(text):
    return dsenv.doctor(io.BytesIO(text.encode())).known


NO_RULE = traceback(
    f"ImportError: cannot import name 'new_thing' from 'transformers.utils' ({SITE}/transformers/utils/__init__.py)",
    "/w/train.py",
    "trl/core.py",
)


@pytest.mark.parametrize(
    "listing",
    [
        "- `transformers` version: 4.44.2\n- TRL version: 0.19.1\n",
        "- Transformers version: 4.44.2\n- trl version: 0.19.1 (latest)\n",
        "I am using transformers 4.44.2 and trl==0.19.1\n",
        "transformers: 4.44.2, trl: v0.19.1\n",
        "transformers版本4.44.2 trl版本0.19.1\n",
        "Name: transformers\nVersion: 4.44.2\n---\nName: trl\nVersion: 0.19.1\n",
        "| transformers | 4.44.2 |\n| trl | 0.19.1 |\n",
        "Successfully installed numpy-1.26.4 transformers-4.44.2 trl-0.19.1\n",
        "transformers              4.44.2                   pypi_0    pypi\ntrl  0.19.1  pyhd8ed1ab_0  conda-forge\n",
    ],
)
def test_versions_in_each_form_tell_which_package_is_too_old(listing):
    assert known(listing + NO_RULE).items() >= {"transformers": "4.44.2", "trl": "0.19.1"}.items()
    first = findings(listing + NO_RULE)[0]
    assert "transformers is the older" in first.message and "pip install 'transformers>=4.52'" in first.fix


def test_the_other_direction():
    first = findings(f"transformers==4.57.1\ntrl==0.9.6\n{NO_RULE}")[0]
    assert "trl is the older" in first.message and first.fix.startswith(
        "pip install 'transformers<4.42'\nOr: pip install 'trl>="
    )


@pytest.mark.parametrize(
    "line",
    [
        "pip install transformers==4.30.0",
        "FutureWarning: it will be removed in transformers 4.46",
        "trl requires transformers>=4.46.0",
        "The example was written by someone who had transformers 4.30 on an old laptop last year",
        "/env/lib/transformers-4.30.0/x.py",
    ],
)
def test_a_version_that_is_only_spoken_of_is_no_fact(line):
    assert "transformers" not in known(f"{line}\n{NO_RULE}")


@pytest.mark.parametrize(
    ("error", "frames", "code", "said"),
    [
        ("ModuleNotFoundError: No module named 'accelerate.new'", ["peft/x.py"], "package-clash", "peft uses accelerate.new"),
        ("AttributeError: module 'numpy' has no attribute 'float'.", ["sklearn/x.py", "numpy/__init__.py __getattr__"], "package-clash", "'numpy<1.24'"),
        ("TypeError: Accelerator.__init__() got an unexpected keyword argument 'new'", ["trl/x.py go"], "package-clash", "argument new"),
        ("TypeError: __init__() got an unexpected keyword argument 'evaluation_strategy'", ["/w/train.py"], "package-clash", "'transformers<4.51'"),
        ("TypeError: Mine.compute_loss() got an unexpected keyword argument 'num_items_in_batch'", ["transformers/trainer.py training_step"], "package-clash", "'transformers<4.46'"),
        ("AttributeError: 'DynamicCache' object has no attribute 'seen_tokens'", ["/w/train.py", "/c/transformers_modules/m/modeling.py f"], "package-clash", "'transformers<4.54'"),
        ("ImportError: cannot import name 'gone' from 'peft'", ["/w/train.py", "/w/llava/model.py"], "package-clash", "llava/model.py uses peft.gone"),
        ("ImportError: tokenizers>=0.19,<0.20 is required for a normal functioning of this module, but found tokenizers==0.15.2.", ["transformers/x.py f"], "package-clash", "'tokenizers>=0.19,<0.20'"),
        ("ImportError: Using the `Trainer` with `PyTorch` requires `accelerate>=0.26.0`: Please run `pip install transformers[torch]`", ["transformers/x.py f"], "package-clash", "'accelerate>=0.26.0'"),
        ("ImportError: DeepSpeed version must be >= 0.9.3. Please update DeepSpeed.", ["accelerate/x.py f"], "package-clash", "'deepspeed>=0.9.3'"),
        ("RuntimeError: This needs PEFT 0.5.0 or higher", ["diffusers/x.py f"], "package-clash", "'peft>=0.5.0'"),
        ("ImportError: LlamaTokenizer requires the SentencePiece library but it was not found", ["transformers/x.py f"], "package-missing", "install sentencepiece"),
        ("importlib.metadata.PackageNotFoundError: No package metadata was found for bitsandbytes", ["transformers/x.py f"], "package-missing", "install bitsandbytes"),
        ("ModuleNotFoundError: No module named 'mpi4py'", ["deepspeed/comm/comm.py mpi_discovery"], "package-missing", "install mpi4py"),
        ("ModuleNotFoundError: No module named 'cv2'", ["/w/train.py"], "package-missing", "opencv-python"),
        ("ImportError: cannot import name 'Mapping' from 'collections'", ["old/x.py"], "python-too-new", "before 3.10"),
        (f"ImportError: cannot import name 'a' from 'torch.b' ({SITE}/torch/b.py)", ["torch/c.py"], "package-damaged", "--force-reinstall"),
        ("RuntimeError: operator torchvision::nms does not exist\ntorch==2.5.1", ["torchvision/x.py"], "torch-abi-mismatch", "'torchvision==0.20.*'"),
    ],
)  # fmt: skip
def test_a_traceback_names_its_packages(error, frames, code, said):
    first = findings(traceback(error, *frames))[0]
    assert (first.code, first.severity) == (code, "error") and said in f"{first.message} {first.fix}"


@pytest.mark.parametrize(
    ("error", "frames"),
    [
        ("ImportError: cannot import name 'Trainr' from 'transformers'", ["/w/train.py"]),
        ("TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'learning_rte'", ["/w/train.py"]),
        ("TypeError: Net.forward() got an unexpected keyword argument 'labels'", ["/w/train.py", "torch/nn/modules/module.py _call_impl"]),
        ("ModuleNotFoundError: No module named 'llava'", ["/w/train.py"]),
        ("ModuleNotFoundError: No module named 'models'", ["/w/train.py", "torch/serialization.py find_class"]),
        ("ModuleNotFoundError: No module named 'datasets.coco'", ["/w/train.py", "/w/engine.py"]),
        ("ImportError: cannot import name 'load_dataset' from 'datasets' (/w/datasets/__init__.py)", ["trl/x.py"]),
        ("AttributeError: 'DeepSpeedEngine' object has no attribute 'generate'", ["trl/x.py f", "deepspeed/runtime/engine.py __getattr__"]),
        ("AttributeError: 'NoneType' object has no attribute 'shape'", ["transformers/x.py forward"]),
        ("AssertionError: the learning rate must be >= 0.0, and ratio<1.0 is required", ["deepspeed/x.py f"]),
        ("KeyError: 'input_ids'", ["/w/train.py", "datasets/x.py f"]),
        ("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", ["torch/distributed/run.py main"]),
    ],
)  # fmt: skip
def test_the_users_own_error_is_none_of_the_environment_and_gets_no_reassurance(error, frames):
    diagnosis = dsenv.doctor(io.BytesIO(traceback(error, *frames).encode()))
    report = render_diagnosis.markdown(diagnosis)
    assert not diagnosis.has_error and diagnosis.findings[0].severity == "warning" and diagnosis.findings[0].fix
    assert "no fault" not in report.lower() and (error in report or "ChildFailed" in error)


def test_the_first_real_error_is_shown_and_not_what_follows_or_was_ignored():
    ignored = "Exception ignored in: <function Pool.__del__>\n" + traceback(
        "ImportError: cannot import name 'x' from 'peft'", "trl/x.py"
    )
    caught = (
        traceback("KeyError: 'caught'", "/w/a.py")
        + "During handling of the above exception, another exception occurred:\n"
    )
    log = (
        ignored
        + caught
        + traceback("ValueError: the real one", "/w/a.py")
        + traceback("subprocess.CalledProcessError: 1", "/w/b.py")
    )
    [finding] = findings(log)
    assert (
        finding.code == "cause-unknown"
        and finding.evidence.endswith("the real one")
        and "doctor --build" in finding.fix
    )


@pytest.mark.parametrize(
    "log",
    [
        f"│ {SITE}/trl/core.py:12 in <module>   │\n│   │\n│ ❱ 12 from transformers import x │\n╰───╯\nERROR",
        f"File {SITE}/trl/core.py:12\n---> 12 from transformers import x\n\nERROR",
        f"{SITE}/trl/core.py:12: in <module>\n    from transformers import x\nE   ERROR",
        f'[rank1]: File "{SITE}/trl/core.py", line 1, in <module>\n[rank0]: File "/w/t.py", line 1, in <module>\n[rank1]: ERROR',
        'File "C:\\env\\Lib\\site-packages\\trl\\core.py", line 1, in <module>\nERROR',
    ],
    ids=["rich", "ipython", "pytest", "ranks", "windows"],
)
def test_each_style_of_traceback(log):
    first = findings(log.replace("ERROR", "ImportError: cannot import name 'x' from 'transformers'\n"))[0]
    assert first.severity == "error" and first.message.startswith("trl uses transformers.x")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("datasets==2.14.6\npyarrow==21.0.0\n", [("package-clash", "error")]),
        ("datasets==2.14.6\npyarrow==21.0.0\nCUDA out of memory\n", [("package-clash", "warning"), ("out-of-memory", "note")]),
        ("transformers==4.52.1\ntorch==2.5.1\n", [("package-clash", "warning")]),
        ("torchcodec==0.2.1\ntorch==2.8.0\n", [("torch-abi-mismatch", "error")]),
        ("flash_attn==2.8.3\ntorch==2.14.0\n", [("package-clash", "warning")]),
        ("flash_attn==2.7.4.post1\ntorch==2.5.1\nGPU: Tesla V100\n", [("package-unfit-for-gpu", "warning")]),
        ("torch==2.3.1\nGPU: NVIDIA H20\n", [("package-unfit-for-gpu", "warning")]),
        ("torch==2.3.1\nGPU: NVIDIA H20\nnvidia-cublas-cu12==12.4.5.8\n", []),
        ("GPU: NVIDIA H100\nFloating point exception (core dumped)\n", [("cause-unknown", "warning")]),
        ("deepspeed 0.15.1 pypi_0 pypi\npytorch 2.5.1 cpu_mkl_py311h1234_101 conda-forge\n", [("torch-cpu-only", "error")]),
        ("pytorch 2.1.0 py3.10_cpu_0 pytorch\npytorch-mutex 1.0 cpu pytorch\n", [("torch-cpu-only", "error")]),
        ("torch==2.5.1+cpu\ndeepspeed==0.15.1\n", []),
        ("torch==2.5.1+cpu\ndeepspeed==0.15.4\n", [("package-bug", "warning")]),
        ("torch==2.7.1\ndeepspeed==0.18.0\nZeRO stage 3\n", []),
        ("torch version .... 2.4.0+rocm6.1\ntorch cuda version .... None\nGPU 0: AMD Instinct MI250\n", []),
        ("c++: fatal error: Killed signal terminated program cc1plus\n", [("compiler-out-of-memory", "error")]),
        ("FAILED: a.cuda.o\n/cuda/bin/nvcc -c a.cu\nKilled\n", [("compiler-out-of-memory", "error")]),
        ("Using /c as PyTorch extensions root...\n\ndeepspeed==0.15.1\n", [("stale-build-lock", "error")]),
        ("Using /c as PyTorch extensions root...\nEmitting ninja build file /c/build.ninja...\n", []),
    ],
)  # fmt: skip
def test_what_versions_and_single_lines_imply(text, expected):
    assert [(finding.code, finding.severity) for finding in findings(text)] == expected


def test_an_extension_gets_a_release_that_is_prebuilt_for_this_torch():
    assert "pip install flash-attn==2.7.4.post1" in findings(CASES["flash-attn-280-torch26"][0])[0].fix


@pytest.mark.parametrize("torch", ["2.5.1+cu126", "2.4.0+cu125"])
def test_a_torch_that_the_table_lacks_stays_where_only_the_toolchain_is_at_fault(torch):
    log = f"c++: not found\ntorch=={torch}\ndeepspeed==0.15.4\n"
    fix = findings(f"{log}GPU 0: NVIDIA A100\n")[0].fix
    assert "dsenv attach" in fix and f"this fits: nvcc 12.{torch[-1]} " in fix
    assert "dsenv attach" not in findings(f"{log}GPU 0: NVIDIA A100\nNvidia driver version: 470.82.01\n")[0].fix


@pytest.mark.parametrize(("torch", "advice"), [("2.3.1", "deepspeed<0.18.3"), ("2.4.0", "deepspeed!=0.18.3,")])
def test_one_error_gets_the_advice_that_works_with_this_torch(torch, advice):
    frames = ("deepspeed/runtime/utils.py count_used_parameters_in_backward", "torch/autograd/graph.py")
    error = traceback("AttributeError: 'NoneType' object has no attribute 'next_functions'", *frames)
    assert findings(f"torch=={torch}\ndeepspeed==0.18.6\n{error}")[0].fix.startswith(f"pip install '{advice}")


def test_advice_suits_the_platform():
    missing = "c++: not found\ntorch==2.5.1\n"
    assert "dsenv attach" in findings(missing)[0].fix
    on_windows = findings(f"- Platform: Windows-10\n{missing}")[0].fix
    assert "Visual Studio" in on_windows and "dsenv" not in on_windows and "conda" not in on_windows
    on_arm = findings("- Platform: Linux-6.8-aarch64-with-glibc2.35\nGPU 0: NVIDIA GH200\nc++: not found\n")[0].fix
    assert "--platform linux-aarch64" in on_arm


def test_attach_is_not_offered_where_torch_must_change():
    assert (
        "attach" not in findings("torch==2.3.1+cu121\nnvcc fatal : Unsupported gpu architecture 'compute_120'\n")[0].fix
    )


@pytest.mark.parametrize(
    ("text", "pin"),
    [
        ("torch==2.0.1\nCUDA error: no kernel image is available\n", "torch==2.0.1"),
        ("torch==2.9.1\nthe provided PTX was compiled with an unsupported toolchain\n", "torch==2.9.1"),
        (
            "deepspeed==0.15.4\ntorch==2.5.1\nImportError: cannot import name 'x' from 'torch.distributed.elastic'\n",
            "deepspeed==0.15.4",
        ),
        (
            "Python version: 3.12.1\ntorch==2.5.1\nRuntimeError: Dynamo is not supported on Python 3.12+\n",
            "--python 3.12",
        ),
    ],
)
def test_a_pin_that_a_line_shows_to_be_broken_is_not_kept(text, pin):
    assert "dsenv solve" in findings(text)[0].fix and pin not in findings(text)[0].fix


def planned(command):
    """Return the stack of a `solve` command, and its requirements on other packages."""
    words, options = shlex.split(command)[2:-2], {}
    while words and words[0].startswith("--"):
        options.setdefault(words[0][2:], []).append(words[1])
        words = words[2:]
    gpus = [gpu.replace("auto", "a100") for gpu in options.pop("gpu")]
    ops = [op for names in options.pop("ops", ()) for op in names.split(",")]
    python = options.pop("python", [""])[0]
    target = dsenv.target(gpus, **{key: values[0] for key, values in options.items()})
    of_stack = [word for word in words if Requirement(word).name in ("torch", "deepspeed")]
    return dsenv.plan(target, dsenv.Request(requirements=of_stack, python=python, ops=ops)), words


def test_every_offered_command_gives_a_stack_without_the_fault(monkeypatch):
    monkeypatch.setattr("dsenv.resolve.solve._plan_with_packages", bare_plan)
    offered = 0
    for name, (text, _) in CASES.items():
        diagnosis = dsenv.doctor(io.BytesIO(text.encode()))
        if not diagnosis.has_error or not (command := diagnosis.to_json()["solve"]):
            continue
        offered += 1
        first = diagnosis.findings[0]
        plan, requirements = planned(command)
        stack, machine = plan.stack, plan.target.machines[0]
        pins = [
            text.removesuffix(".*") for text in requirements if "==" in text and not re.match("torch=|deepspeed=", text)
        ]
        listing = [f"torch=={stack.torch}", f"deepspeed=={stack.deepspeed}", f"python=={stack.python}", *pins]
        listing += [f"cuda-nvcc=={stack.cuda}", f"gxx=={stack.gxx}.1", f"GPU: {machine.gpus[0].name}"]
        again = dsenv.doctor(io.BytesIO("\n".join(listing).encode()), target=plan.target)
        assert [one.message for one in again.findings if one.code == first.code] == [], name

        # What the fix says to install holds in the new environment too.
        described = known_patterns().codes.get(first.code)
        advised = re.match(r"pip install '?([^'\s]+)", first.fix)
        if need := (described and described.needs) or (advised and "unfit" not in first.code and advised[1]):
            need, versions = Requirement(need), {"torch": stack.torch, "deepspeed": stack.deepspeed}
            if need.name in versions:
                assert versions[need.name] in need.specifier, name
            elif need.specifier:
                assert str(need) in map(str, map(Requirement, (*requirements, *stack.constraints))), name
    assert offered > 70


def bare_plan(prepared):
    """The stack alone, as the tiny registries lack these packages."""
    return make_plan(prepared.problem, choose(prepared.problem), ())


def test_damaged_logs_never_crash_it():
    dice, texts = random.Random(17), [text for text, _ in CASES.values()]
    for _ in range(150):
        lines = [line for text in dice.sample(texts, 3) for line in text.splitlines() if dice.random() < 0.7]
        lines = [line[: dice.randrange(len(line) + 1)] if dice.random() < 0.15 else line for line in lines]
        for finding in findings("\n".join(["a log", *lines])):
            assert finding.message and "{package}" not in finding.message + finding.fix


LIGHTNING = "pytorch_lightning/loops/loop.py run"


@pytest.mark.parametrize(
    "log",
    [
        "transformers==4.45.0\n" + traceback("ImportError: This requires transformers>=4.41.0", "trl/x.py"),
        "numpy==1.19.5\n" + traceback("ValueError: numpy.dtype size changed, may indicate binary incompatibility", "h5py/x.py"),
        "Python version: 3.11.4\n" + traceback("TypeError: 'type' object is not subscriptable", "trl/x.py"),
        traceback("AttributeError: 'FeatureCache' object has no attribute 'size'", "/w/train.py", "datasets/x.py f"),
        traceback("TypeError: Model.training_step() takes 2 positional arguments but 3 were given", "/w/train.py", LIGHTNING),
        traceback("TypeError: Trainer.__init__() got an unexpected keyword argument 'tokenizer'", "/w/train.py", LIGHTNING),
        traceback("TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'lr'", "/w/train.py", "hydra/_internal/x.py call"),
        traceback("AttributeError: module 'torch.optim' has no attribute 'Adamw'", "/w/train.py", "/w/build.py f").replace("code()", "getattr(torch.optim, name)"),
        traceback("ModuleNotFoundError: No module named 'parser'", "/w/train.py", "/w/options.py"),
        traceback("ValueError: mutable default <class 'list'> for field x is not allowed: use default_factory", "/w/train.py", "/w/options.py"),
        traceback("ImportError: Please install from source, or install additional dependencies", "trl/x.py"),
        traceback("ImportError: Run pip install git+https://example.org/x.git, or pip install -r extra.txt", "trl/x.py"),
        traceback("ImportError: Please run pip install 数据", "trl/x.py"),
        "[3/100] step 30\nKilled\n",
        "run.sh: line 3: 4711 Killed   python train.py\n",
        "Bus error\n",
        "Aborted\n",
        "Fatal Python error: Aborted\n",
        "CUDA error: an illegal memory access was encountered\n",
        "srun: error: gpu01: task 0: Exited with exit code 1\n",
        "CUDA out of memory. Trying a smaller batch\n" + traceback("KeyError: 'labels'", "/w/train.py"),
    ],
)  # fmt: skip
def test_a_failure_that_shows_no_fault_of_the_environment_is_a_warning(log):
    assert findings(log)[0].severity == "warning"


@pytest.mark.parametrize(
    ("log", "said", "never"),
    [
        (traceback("ModuleNotFoundError: No module named 'amp_C'", "megatron/x.py"), "not on PyPI", "pip install apex"),
        (traceback("ImportError: Please run pip install cupy-<your CUDA>", "trl/x.py"), "pip install cupy", "cupy-"),
        (f"transformers==4.40.\ntrl==0.19.1\n{NO_RULE}", "'transformers>=4.52'", "4.40.'"),
        ("Exception: data did not match any variant of untagged enum ModelWrapper\n", "'transformers>=4.45'", "tokenizers>"),
        ("flash_attn==2.5.8\n" + traceback("ImportError: It requires the flash_attn package", "trl/x.py"), "dsenv doctor", "pip install"),
        (f"x.h:3:1: note: in {SITE}/torch/a.h\nc++: not found\n", "dsenv attach", "Visual Studio"),
        ("torch==1.13.1\nGPU: RTX 4090\nRuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR\n", "another CUDA", "torch==1.13.1"),
    ],
)  # fmt: skip
def test_advice_that_can_be_followed(log, said, never):
    first = findings(log)[0]
    assert first.severity == "error" and said in first.fix and never not in first.fix


@pytest.mark.parametrize(
    ("log", "codes"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in step 7.0\n", ["out-of-memory"]),
        ("CUDA out of memory\n" + traceback("RuntimeError: NCCL communicator was aborted", "/w/t.py"), ["out-of-memory"]),
        ("Using /c as PyTorch extensions root...\n{'loss': 2.31, 'epoch': 0.1}\n", []),
        ("Using /c as PyTorch extensions root...\nstep 1 loss: 2.31\n", []),
    ],
)  # fmt: skip
def test_what_is_no_fault_at_all(log, codes):
    assert [finding.code for finding in findings(log)] == codes
