"""The checks of the ops. One run does a Task, and prints a line for each step.

To add a check, write a method of Probe that returns a short result or raises, and call it through `step` in `run`.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import re
import sys
import time
import traceback
import types
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator

from .gpus import take_gpus
from .op_builds import Load, OpBuilds
from .process import Skipped, become_rank_0, forget_launcher, free_local_port, leave

MARK = "dsenv-step: "
GPU_STEP = "gpu"
CPU_ADAM_STEP = "cpu_adam steps"
CPU_STEP = "DeepSpeed on a CPU"
ZERO_STEP = "ZeRO offload step"
FOR_CPU = " for this CPU"
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Task:
    """What one run of the probe does."""

    ops: dict[str, str]  # each op's builder class
    reuse: bool = False  # link the objects that an earlier proof compiled from the same
    keep: bool = False  # keep the objects that this one compiles
    extensions: str = ""  # where to build, if not in the environment's own extensions cache
    # A capability. The probe then takes the code path of a node that has such a GPU. Left alone on a machine without
    # one, DeepSpeed would pick its CPU accelerator and never look at nvcc.
    pretend: str = ""
    arch_list: str = ""  # replaces the environment's TORCH_CUDA_ARCH_LIST
    use_gpu: bool = False  # look for a real GPU, and run on it
    need_gpu: bool = False  # the driver shows one, so it is a fault if CUDA does not
    most_gpus: int = 1  # look for this many with room
    zero: bool = False  # take ZeRO offload steps
    without_cuda: bool = False  # hide the GPU and the toolkit
    hide_triton: bool = False
    for_cpu: bool = False  # build those of the ops that a job on this machine's CPU can load, and check nothing else
    hide_gpu: bool = False


class Probe:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.pretended = tuple(map(int, task.pretend.split("."))) if task.pretend else ()
        self.builds = OpBuilds(task.ops, keep=task.keep)
        self.gpus: list[dict[str, Any]] = []  # those with room. It runs on the first.
        self.cpu_adam: Any = None
        self.cpu_adam_has_kernels = False

    def run(self) -> None:
        task = self.task
        self.set_variables()
        if task.use_gpu and not self.step(GPU_STEP, self.find_gpu):
            return
        self.step("import", self.import_deepspeed)
        if task.for_cpu:
            self.build_for_cpu()
            return
        suffix = f" for {task.pretend}" if task.pretend else ""
        for op in list(self.builds.waiting):
            self.step(op + suffix, partial(self.build, op))
        if "cpu_adam" in task.ops:
            self.step(CPU_ADAM_STEP, self.check_cpu_adam)
        if task.pretend:
            self.step("torch code" + suffix, self.check_torch_code)
        if task.use_gpu:
            self.step("fused_adam steps", self.check_fused_adam)
        if task.zero:
            self.step(ZERO_STEP, self.check_zero)

    def build_for_cpu(self) -> None:
        if self.step(CPU_STEP, self.find_cpu_accelerator):
            for op in list(self.builds.waiting):
                self.step(op + FOR_CPU, partial(self.build, op))

    def step(self, name: str, check: Callable[[], str]) -> bool:
        """Run one check, report it, and return whether it passed. A failure ends the process."""
        print(f"\n==== {name}", flush=True)
        self._report(name, "started", "", 0)  # a step that starts and never ends has crashed the process
        start = time.time()
        try:
            status, detail = "passed", check()
        except Skipped as reason:
            status, detail = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            status, detail = "failed", f"{type(error).__name__}: {error}".splitlines()[0][:500]
        self._report(name, status, detail, time.time() - start)
        if status == "failed":
            leave(1)
        return status == "passed"

    def _report(self, name: str, status: str, detail: str, seconds: float) -> None:
        step = {"name": name, "status": status, "detail": detail, "seconds": round(seconds, 1), "gpus": self.gpus}
        os.write(1, f"\n{MARK}{json.dumps(step)}\n".encode())  # in one piece, as compilers write here too

    def set_variables(self) -> None:
        task = self.task
        forget_launcher()
        if task.extensions:
            os.environ["TORCH_EXTENSIONS_DIR"] = os.path.abspath(task.extensions)
        if task.arch_list:
            os.environ["TORCH_CUDA_ARCH_LIST"] = task.arch_list
        if task.without_cuda or task.hide_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if not task.reuse:
            os.environ["DSENV_REUSE_OPS"] = "0"
        # Earlier releases pick CUDA anyway, and 0.12 recurses for ever if it is told to.
        if task.pretend and deepspeed_version() >= (0, 14, 1):
            os.environ["DS_ACCELERATOR"] = "cuda"
        elif task.hide_gpu and deepspeed_version() >= (0, 14, 3):
            os.environ["DS_ACCELERATOR"] = "cpu"
        else:
            os.environ.pop("DS_ACCELERATOR", None)

    def find_gpu(self) -> str:
        self.gpus = take_gpus(1, is_expected=self.task.need_gpu, look_for=self.task.most_gpus)
        import torch

        torch.zeros(1, device="cuda").add(1).item()
        return "{name} ({capability})".format(**self.gpus[0])

    def find_cpu_accelerator(self) -> str:
        """Skip unless this DeepSpeed can train on a CPU. Leave out the ops that it does not have there."""
        import deepspeed

        accelerator = deepspeed.accelerator.get_accelerator() if hasattr(deepspeed, "accelerator") else None
        if not accelerator or accelerator.device_name() != "cpu":
            raise Skipped(f"release {deepspeed.__version__} trains only on a GPU")
        free_local_port()  # skips where no job could start
        for op, builder in self.task.ops.items():
            if getattr(accelerator.get_op_builder(builder), "__name__", "") != builder:
                self.builds.waiting.remove(op)
        return f"with {accelerator.communication_backend_name()}"

    def import_deepspeed(self) -> str:
        if self.task.hide_triton:
            sys.modules["triton"] = None  # type: ignore[assignment]
        import torch
        import torch.utils.cpp_extension

        if self.task.without_cuda:
            torch.utils.cpp_extension.CUDA_HOME = None
        self.builds.watch_ninja(torch.utils.cpp_extension)
        # Some releases ask for the capability on import. Told that there is a GPU, others would try to open it.
        with self._pretending(only="get_device_capability"):
            import deepspeed

        return f"torch {torch.__version__}, DeepSpeed {deepspeed.__version__}"

    @contextlib.contextmanager
    def _pretending(self, only: str = "") -> Iterator[None]:
        """Make torch.cuda's functions, or `only` that one, answer for the pretended GPU, if there is one."""
        import torch

        if not self.pretended:
            yield
            return
        major, minor = self.pretended
        device = types.SimpleNamespace(major=major, minor=minor, name="target", total_memory=1 << 34)
        answers: dict[str, Callable[..., object]] = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_capability": lambda *_, **__: (major, minor),
            "get_device_properties": lambda *_, **__: device,
        }
        if only:
            answers = {only: answers[only]}
        originals = {name: getattr(torch.cuda, name) for name in answers}
        vars(torch.cuda).update(answers)
        try:
            yield
        finally:
            vars(torch.cuda).update(originals)

    def build(self, op: str) -> str:
        import deepspeed.ops.op_builder

        load, loaded = self._load(op)
        if self.pretended and getattr(load.builder, "build_for_cpu", False):
            # Some releases swallow this error, and build an op that has no CUDA in it.
            deepspeed.ops.op_builder.builder.assert_no_cuda_mismatch()
            raise RuntimeError(f"DeepSpeed built {op} without CUDA")
        has_kernels = any(source.endswith(".cu") for source in load.builder.sources())
        if op == "cpu_adam":
            self.cpu_adam = load.module
            self.cpu_adam_has_kernels = has_kernels
        how = "reused an earlier build" if load.was_reused else "compiled"
        if not (has_kernels and self.pretended):
            return f"{how}, linked and {loaded}"
        with open(os.path.join(os.path.dirname(load.module.__file__), "build.ninja")) as stream:
            code = self._best_code(re.findall(r"code=sm_(\d+)", stream.read()))
        if not code:
            raise RuntimeError(f"{op} was compiled, but not for compute capability {self.task.pretend}")
        return f"{how} for sm_{code}, linked and {loaded}"

    def _load(self, op: str) -> tuple[Load, str]:
        """Build and load the op, and say how it was loaded. Without a driver, the toolkit's stub stands in for it."""
        with self._pretending():  # builders ask about the GPU only while they prepare
            self.builds.start(op)
        try:
            return self.builds.finish(op), "loaded"
        except ImportError as error:
            stub = os.path.join(sys.prefix, "dsenv/lib/libcuda.so")
            if not (self.pretended and "libcuda.so.1" in str(error) and os.path.exists(stub)):
                raise
        ctypes.CDLL(stub)
        load = self.builds.loads[op]
        with self._pretending():
            load.module = load.builder.load(verbose=True)
        return load, "loaded with a stub for the driver"

    def _best_code(self, codes: list[str]) -> int:
        """Return the newest of the sm_ numbers that runs on the pretended GPU, or 0."""
        major, minor = self.pretended
        runnable = [code for code in map(int, codes) if code // 10 == major and code % 10 <= minor]
        return max(runnable, default=0)

    def check_torch_code(self) -> str:
        import torch

        flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
        code = self._best_code(re.findall(r"sm_(\d+)", flags))
        if not code:
            raise RuntimeError(f"torch has no machine code for compute capability {self.task.pretend}, only: {flags}")
        return f"has sm_{code}"

    def check_cpu_adam(self) -> str:
        import torch
        from deepspeed.ops.adam import DeepSpeedCPUAdam, cpu_adam

        if self.cpu_adam_has_kernels and not torch.cuda.is_available():
            raise Skipped("this DeepSpeed's cpu_adam opens the GPU when it starts")
        # Hand over the op that was just built: a second load, no longer pretending, could build another.
        cpu_adam.CPUAdamBuilder = lambda: types.SimpleNamespace(load=lambda: self.cpu_adam)
        return compare_with_adamw(DeepSpeedCPUAdam, "cpu")

    def check_fused_adam(self) -> str:
        from deepspeed.ops.adam import FusedAdam

        return compare_with_adamw(FusedAdam, "cuda")

    def check_zero(self) -> str:
        import deepspeed
        import torch
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        become_rank_0()
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 16)
        first_weights = model.weight.detach().clone()
        config = {
            "train_batch_size": 4,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 4096},
        }
        engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        if not isinstance(optimizer.optimizer, DeepSpeedCPUAdam):
            raise RuntimeError(f"ZeRO offload used {type(optimizer.optimizer).__name__}, not DeepSpeedCPUAdam")
        batch = torch.randn(4, 16).to(engine.device)
        losses = []
        for _ in range(3):
            loss = engine(batch).pow(2).mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        if not losses[-1] < losses[0] or torch.equal(model.weight.detach().cpu(), first_weights):
            raise RuntimeError(f"three ZeRO steps did not lower the loss: {losses}")
        return f"loss {losses[0]:.3f} to {losses[-1]:.3f}"


def deepspeed_version() -> tuple[int, ...]:
    """Return DeepSpeed's version without importing it. A source tree that was never built counts as new."""
    spec = importlib.util.find_spec("deepspeed")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else ""
    try:
        with open(os.path.join(folder, "git_version_info_installed.py")) as stream:
            return tuple(map(int, re.findall(r"\d+", stream.readline())[:3]))
    except OSError:
        return (999,)


def compare_with_adamw(optimizer_class: Any, device: str) -> str:
    """Take five steps with the optimizer and with torch's own AdamW, and raise if the weights differ."""
    import torch

    torch.manual_seed(0)
    start = torch.randn(4099)  # not a multiple of any SIMD width, so that the scalar tail runs too
    ours = torch.nn.Parameter(start.clone().to(device))
    theirs = torch.nn.Parameter(start.clone().to(device))
    options = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-8}
    optimizers = optimizer_class([ours], **options), torch.optim.AdamW([theirs], **options)
    for _ in range(5):
        ours.grad = torch.randn(4099).to(device)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    error = (ours - theirs).abs().max().item()
    if not error <= TOLERANCE:  # NaN fails too
        raise RuntimeError(f"after 5 steps it differs from torch.optim.AdamW by {error:.1e}")
    return f"5 steps match torch.optim.AdamW to {error:.0e}"


def main(task: dict[str, Any]) -> None:
    Probe(Task(**task)).run()
    leave(0)
