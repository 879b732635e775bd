"""The smoke build. The environment's Python runs it with a job as JSON, and it prints a marked line for each step.

With job["pretend"], a capability, it takes the code path of a node that has such a GPU. Left alone on a machine
without one, DeepSpeed would pick its CPU accelerator and never look at nvcc.

It reaches a node on stdin, so it has to stay one file.
"""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
import types
from functools import partial
from typing import Any, Callable, Iterator

TOLERANCE = 1e-5
MARK = "dsenv-step: "
BYTES_FOR_EACH_COMPILER = 2 << 30  # one takes 1.5 GB
COMPILERS_FOR_EACH_OP = 2


class Skipped(Exception):
    pass


class Load(threading.Thread):
    """One builder's load(). Most of that is waiting for ninja, so the next op can start meanwhile."""

    def __init__(self, builder: Any, compilers: int) -> None:
        super().__init__(daemon=True)
        self.builder, self.compilers = builder, compilers
        self.prepared = threading.Event()
        self.module: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.module = self.builder.load(verbose=True)
        except BaseException as error:
            self.error = error
        finally:
            self.prepared.set()


def compilers_at_once() -> int:
    """One more than the cores, memory allowing: more are slower."""
    if os.environ.get("MAX_JOBS", "").isdigit():  # torch's name for it
        return int(os.environ["MAX_JOBS"])
    return min(len(os.sched_getaffinity(0)) + 1, memory() // BYTES_FOR_EACH_COMPILER)


def memory() -> int:
    """Login nodes and jobs often have a cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as stream:
        for group in (line.strip().split(":", 2)[2].split("/") for line in stream):
            for folder in ("/".join(group[:depth]) for depth in range(1, len(group) + 1)):
                for path in (f"{folder}/memory.max", f"/memory{folder}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError), open(f"/sys/fs/cgroup{path}") as limit:
                        limits.append(int(limit.read()))
    return min(limits)


class Probe:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.pretended: tuple[int, ...] = tuple(map(int, job["pretend"].split("."))) if job["pretend"] else ()
        # This stays where the environment has no such module of dsenv's.
        self.cache: Any = types.SimpleNamespace(reuse=False, reused=())
        self.loads: dict[str, Load] = {}
        self.room = compilers_at_once()

    def step(self, name: str, work: Callable[[], str]) -> None:
        """A step that starts and never ends has crashed the process."""
        print(f"\n==== {name}", flush=True)
        self._report(name, "started", "", 0)
        start = time.time()
        try:
            status, detail = "passed", work()
        except Skipped as reason:
            status, detail = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            status, detail = "failed", f"{type(error).__name__}: {error}".splitlines()[0][:500]
        self._report(name, status, detail, time.time() - start)
        if status == "failed":
            leave(1)

    def _report(self, name: str, status: str, detail: str, seconds: float) -> None:
        step = json.dumps({"name": name, "status": status, "detail": detail, "seconds": round(seconds, 1)})
        os.write(1, f"\n{MARK}{step}\n".encode())  # in one piece, as compilers write here too

    def run(self) -> None:
        if self.job["extensions"]:
            os.environ["TORCH_EXTENSIONS_DIR"] = os.path.abspath(self.job["extensions"])
        if self.job["arch_list"]:
            os.environ["TORCH_CUDA_ARCH_LIST"] = self.job["arch_list"]
        if self.job["find_gpu"]:
            self.step("gpu", self.find_gpu)
        self.step("import", self.import_deepspeed)
        suffix = f" for {self.job['pretend']}" if self.pretended else ""
        # fused_adam first: it is the one that fails on a wrong nvcc.
        self.waiting = sorted(self.job["ops"], key=lambda op: (op != "fused_adam", op != "cpu_adam"))
        for op in list(self.waiting):
            self.step(op + suffix, partial(self.build, op))
        if "cpu_adam" in self.job["ops"]:
            self.step("cpu_adam steps", self.check_cpu_adam)
        if self.pretended:
            self.step("torch code" + suffix, self.check_torch_code)
        if self.job["find_gpu"]:
            self.step("fused_adam steps", self.check_fused_adam)
        if self.job["zero"]:
            self.step("ZeRO offload step", self.check_zero)

    def find_gpu(self) -> str:
        import torch

        if not torch.cuda.is_available():
            if self.job["need_gpu"]:
                torch.cuda.init()  # says why
                raise RuntimeError("the driver shows a GPU, and torch sees none")
            self._report("gpu", "skipped", "torch sees no GPU on this machine", 0)
            leave(0)
        return "{} ({}.{})".format(torch.cuda.get_device_name(0), *torch.cuda.get_device_capability(0))

    def import_deepspeed(self) -> str:
        # Earlier releases pick CUDA anyway, and 0.12 recurses for ever if it is told to.
        if self.pretended and deepspeed_version() >= (0, 14, 1):
            os.environ["DS_ACCELERATOR"] = "cuda"
        else:
            os.environ.pop("DS_ACCELERATOR", None)
        if self.job["hide_triton"]:
            sys.modules["triton"] = None  # type: ignore[assignment]
        if self.job["without_cuda"]:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch
        import torch.utils.cpp_extension

        if self.job["without_cuda"]:
            torch.utils.cpp_extension.CUDA_HOME = None
        self._watch_ninja(torch.utils.cpp_extension)
        # Some releases ask for the capability on import. Told that there is a GPU, others would try to open it.
        with self._pretending("get_device_capability"):
            import deepspeed

        return f"torch {torch.__version__}, DeepSpeed {deepspeed.__version__}"

    @contextlib.contextmanager
    def _pretending(self, *only: str) -> Iterator[None]:
        """Answer torch.cuda's questions about the GPU, or `only` those, for the target."""
        import torch

        major, minor = self.pretended or (0, 0)
        device = types.SimpleNamespace(major=major, minor=minor, name="target", total_memory=1 << 34)
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_capability": lambda *_, **__: (major, minor),
            "get_device_properties": lambda *_, **__: device,
        }
        before = {name: getattr(torch.cuda, name) for name in only or answers if self.pretended}
        vars(torch.cuda).update({name: answers[name] for name in before})
        try:
            yield
        finally:
            vars(torch.cuda).update(before)

    def _watch_ninja(self, cpp_extension: Any) -> None:
        run_ninja = cpp_extension._run_ninja_build

        def announced(*arguments: Any, **options: Any) -> None:
            thread = threading.current_thread()
            if isinstance(thread, Load):
                thread.prepared.set()
            run_ninja(*arguments, **options)

        cpp_extension._run_ninja_build = announced
        self.cache = sys.modules.get("_dsenv_op_reuse", self.cache)
        self.cache.reuse, self.cache.keep = self.cache.reuse and self.job["reuse"], self.job["keep"]

    def _start_loads(self, needed: str) -> None:
        """Start `needed`, and what else there is room for. One prepares at a time, as builders edit os.environ."""
        import deepspeed.ops.op_builder

        for op in list(self.waiting):
            compilers = COMPILERS_FOR_EACH_OP
            at_work = sum(load.compilers for load in self.loads.values() if load.is_alive())
            if op != needed and at_work + compilers > self.room:
                return
            self.waiting.remove(op)
            variables = dict(os.environ)
            load = self.loads[op] = Load(getattr(deepspeed.ops.op_builder, self.job["ops"][op])(), compilers)
            load.start()
            load.prepared.wait()
            os.environ.update(variables)
            if load.error:
                return

    def build(self, op: str) -> str:
        import deepspeed.ops.op_builder

        with self._pretending():  # builders ask about the GPU only while they prepare
            self._start_loads(op)
        load = self.loads[op]
        load.join()
        if load.error:
            raise load.error
        builder, module = load.builder, load.module
        if self.pretended and getattr(builder, "build_for_cpu", False):
            # Some releases swallow this error, and build an op that has no CUDA in it.
            deepspeed.ops.op_builder.builder.assert_no_cuda_mismatch()
            raise RuntimeError(f"DeepSpeed built {op} without CUDA")
        has_kernels = any(source.endswith(".cu") for source in builder.sources())
        folder = os.path.dirname(module.__file__)
        made = "reused an earlier build" if folder in self.cache.reused else "compiled"
        if op == "cpu_adam":
            self.cpu_adam, self.cpu_adam_has_kernels = module, has_kernels
        if not (has_kernels and self.pretended):
            return f"{made}, linked and loaded"
        with open(os.path.join(folder, "build.ninja")) as stream:
            code = self._runnable(re.findall(r"code=sm_(\d+)", stream.read()))
        if not code:
            raise RuntimeError(f"{op} was compiled, but not for compute capability {self.job['pretend']}")
        return f"{made} for sm_{code}, linked and loaded"

    def _runnable(self, codes: list[str]) -> int:
        major, minor = self.pretended
        return max((int(code) for code in codes if int(code) // 10 == major and int(code) % 10 <= minor), default=0)

    def check_torch_code(self) -> str:
        import torch

        flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
        code = self._runnable(re.findall(r"sm_(\d+)", flags))
        if not code:
            raise RuntimeError(f"torch has no machine code for compute capability {self.job['pretend']}, only: {flags}")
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

        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = str(listener.getsockname()[1])
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 16)
        start = copy.deepcopy(model.weight.detach())
        config = {
            "train_batch_size": 4,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 4096},
        }
        engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        if not isinstance(optimizer.optimizer, DeepSpeedCPUAdam):
            raise RuntimeError(f"ZeRO offload used {type(optimizer.optimizer).__name__}, not DeepSpeedCPUAdam")
        batch, losses = torch.randn(4, 16).to(engine.device), []
        for _ in range(3):
            loss = engine(batch).pow(2).mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        if not losses[-1] < losses[0] or torch.equal(model.weight.detach().cpu(), start):
            raise RuntimeError(f"three ZeRO steps did not lower the loss: {losses}")
        return f"loss {losses[0]:.3f} to {losses[-1]:.3f}"


def deepspeed_version() -> tuple[int, ...]:
    """Without importing it. A source tree that was never built counts as new."""
    spec = importlib.util.find_spec("deepspeed")
    try:
        with open(
            os.path.join(os.path.dirname((spec and spec.origin) or ""), "git_version_info_installed.py")
        ) as stream:
            return tuple(map(int, re.findall(r"\d+", stream.readline())[:3]))
    except OSError:
        return (999,)


def compare_with_adamw(optimizer_class: Any, device: str) -> str:
    import torch

    torch.manual_seed(0)
    start = torch.randn(4099)  # not a multiple of any SIMD width, so that the scalar tail runs too
    ours, theirs = (torch.nn.Parameter(start.clone().to(device)) for _ in range(2))
    options = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-8}
    optimizers = optimizer_class([ours], **options), torch.optim.AdamW([theirs], **options)
    for _ in range(5):
        ours.grad = torch.randn(4099).to(device)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    error = (ours - theirs).abs().max().item()
    if not error <= TOLERANCE:
        raise RuntimeError(f"after 5 steps it differs from torch.optim.AdamW by {error:.1e}")
    return f"5 steps match torch.optim.AdamW to {error:.0e}"


def leave(status: int) -> None:
    """Skip destructors: a half-built optimizer's would print the misleading `ds_opt_adam` error."""
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.suppress(Exception):  # another op's ninja may still be at work
        for child in __import__("psutil").Process().children():
            child.terminate()
    os._exit(status)


if __name__ == "__main__":
    del sys.path[0]  # dsenv's folder is not the environment's business
    Probe(json.loads(sys.argv[1])).run()
    leave(0)
