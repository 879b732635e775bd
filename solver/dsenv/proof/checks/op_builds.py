"""Build DeepSpeed's ops by their own builders, side by side."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import threading
from typing import Any

BYTES_FOR_EACH_COMPILER = 2 << 30  # one takes 1.5 GB
COMPILERS_FOR_EACH_OP = 2


class Load(threading.Thread):
    """One builder's load(). Most of that is waiting for ninja, so the next op can start meanwhile."""

    def __init__(self, builder: Any) -> None:
        super().__init__(daemon=True)
        self.builder = builder
        self.prepared = threading.Event()  # it has reached ninja, or has ended
        self.was_reused = False
        self.module: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.module = self.builder.load(verbose=True)
        except BaseException as error:
            self.error = error
        finally:
            self.prepared.set()


class OpBuilds:
    """Builds the ops by their own builders, side by side as far as cores and memory allow."""

    def __init__(self, ops: dict[str, str], *, keep: bool) -> None:
        """`ops` has each op's builder class. With `keep`, the objects are kept for later builds."""
        self.ops = ops
        self.keep = keep
        # fused_adam comes first: it is the one that fails on a wrong nvcc.
        self.waiting = sorted(ops, key=lambda op: (op != "fused_adam", op != "cpu_adam"))
        self.loads: dict[str, Load] = {}
        self.most_at_once = compilers_at_once() // COMPILERS_FOR_EACH_OP

    def watch_ninja(self, cpp_extension: Any) -> None:
        """Learn when a load reaches ninja. Do here what a job's wrapper does, to learn whether objects were reused."""
        wrapped = cpp_extension._run_ninja_build
        op_reuse = import_op_reuse()
        run_ninja = getattr(wrapped, "__wrapped__", wrapped) if op_reuse else wrapped
        may_reuse = os.environ.get("DSENV_REUSE_OPS") != "0"

        def run(build_directory: str, *arguments: Any, **options: Any) -> None:
            load = threading.current_thread()
            if not isinstance(load, Load):
                wrapped(build_directory, *arguments, **options)
                return
            build = op_reuse.OpBuild(build_directory) if op_reuse else None
            load.was_reused = bool(build and may_reuse and build.reuse())
            load.prepared.set()
            if load.was_reused:
                return
            if build:
                build.reset()
            run_ninja(build_directory, *arguments, **options)
            if build and self.keep:
                build.keep()

        cpp_extension._run_ninja_build = run

    def start(self, needed: str) -> None:
        """Start `needed`, and what else there is room for. One prepares at a time, as builders edit os.environ."""
        import deepspeed.ops.op_builder

        for op in list(self.waiting):
            running = sum(load.is_alive() for load in self.loads.values())
            if op != needed and running >= self.most_at_once:
                return
            self.waiting.remove(op)
            variables = dict(os.environ)
            load = self.loads[op] = Load(getattr(deepspeed.ops.op_builder, self.ops[op])())
            load.start()
            load.prepared.wait()
            for name, value in variables.items():
                if os.environ.get(name) != value:
                    os.environ[name] = value
            if load.error:
                return

    def finish(self, op: str) -> Load:
        load = self.loads[op]
        load.join()
        if load.error:
            raise load.error
        return load


def import_op_reuse() -> Any:
    """Return the environment's copy of runtime/op_reuse.py, or None if it has none."""
    return importlib.import_module("_dsenv_op_reuse") if importlib.util.find_spec("_dsenv_op_reuse") else None


def compilers_at_once() -> int:
    """Return MAX_JOBS, which is torch's name for it.

    Without it: one more than the cores, if there is memory for them.
    """
    if os.environ.get("MAX_JOBS", "").isdigit():
        return int(os.environ["MAX_JOBS"])
    return min(len(os.sched_getaffinity(0)) + 1, usable_memory() // BYTES_FOR_EACH_COMPILER)


def has_room_for_two_probes() -> bool:
    """Return whether one more op can be built in another process. It uses the cores that others leave idle."""
    if os.environ.get("MAX_JOBS", "").isdigit():
        return False
    return usable_memory() // BYTES_FOR_EACH_COMPILER >= compilers_at_once() + COMPILERS_FOR_EACH_OP


def usable_memory() -> int:
    """Return the machine's memory in bytes, or a cgroup's limit if that is lower, as on login nodes and in jobs."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in own_cgroups():
        for path in (f"/sys/fs/cgroup{group}/memory.max", f"/sys/fs/cgroup/memory{group}/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError), open(path) as limit:
                limits.append(int(limit.read()))
    return min(limits)


def own_cgroups() -> list[str]:
    """Return the paths of this process's cgroups and of all those above them."""
    groups = []
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as stream:
        for line in stream:
            names = line.strip().split(":", 2)[2].split("/")
            groups += ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]
    return groups
