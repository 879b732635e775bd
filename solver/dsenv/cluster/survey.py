"""Learn what each node of a cluster is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dsenv.cluster.launcher import Launcher
from dsenv.context import Context
from dsenv.errors import DsenvError, InputError, SurroundingsError
from dsenv.machine import readers
from dsenv.machine.detect import machine_from_reading
from dsenv.machine.host import DEVICE_FILES, glibc_of, platform_of
from dsenv.model.machine import Machine
from dsenv.runtime.settings import cpu_key
from dsenv.table.model import Table
from dsenv.util import process
from dsenv.util.log import log
from dsenv.util.text import bullet_list, counted, short_list
from dsenv.util.threads import in_parallel

NODES_AT_ONCE = 64
_MARK = "==== dsenv "
# It only collects what detection on this machine reads. A login node's Python may not run on the nodes.
SCRIPT = f"""\
root=${{DSENV_SYSTEM_ROOT:-}}
part() {{ printf '\\n%s\\n' "{_MARK}$1"; }}
part system; uname -sm
part glibc; getconf GNU_LIBC_VERSION
part cpu; sed '/^$/q' "$root/proc/cpuinfo"
part devices; for file in {" ".join(DEVICE_FILES)}; do [ -e "$root/$file" ] && echo "$file"; done
part module; cat {" ".join(f'"$root/{path}"' for path in readers.MODULE_FILES)} 2>/dev/null
part models; cat "$root"/{readers.MODEL_FILES} 2>/dev/null
for fields in {" ".join(readers.SMI_QUERIES)}; do
    part "$fields"; nvidia-smi --query-gpu="$fields" --format=csv,noheader; status=$?
    part "$fields status"; echo $status
    [ $status = 0 ] && break
done
part end"""


@dataclass(frozen=True)
class Node:
    name: str
    machine: Machine
    cpu: str  # stands for its features
    may_have_gpu: bool
    smi_said: str  # if it has an nvidia-smi that shows no GPU


@dataclass(frozen=True)
class Survey:
    nodes: tuple[Node, ...]
    unreached: Mapping[str, str]  # the reason, by the node's name

    @property
    def machines(self) -> tuple[Machine, ...]:
        """One machine for each group of equal nodes, which has their names."""
        names: dict[Machine, list[str]] = {}
        for node in self.nodes:
            names.setdefault(node.machine, []).append(node.name)
        return tuple(replace(machine, nodes=tuple(nodes)) for machine, nodes in names.items())


def survey_nodes(context: Context, launcher: Launcher) -> Survey:
    """Ask every node at once. One that is down or slow is reported, and holds up no other."""
    problems = dict(launcher.nodes)
    usable = [name for name, problem in problems.items() if not problem]

    def ask(name: str) -> Node | None:
        try:
            return _ask_node(launcher, name, context.table)
        except DsenvError as error:
            problems[name] = error.message.rstrip(".")
            return None
        finally:
            advance(1)

    with context.progress.step(f"Asking {counted(len(usable), 'node')}", len(usable)) as advance:
        nodes = [node for node in in_parallel(ask, usable, NODES_AT_ONCE) if node]
    unreached = {name: problem for name, problem in problems.items() if problem}
    if not nodes:
        hint = "--launcher-args passes options to srun or ssh, and --node-timeout gives busy nodes more time."
        raise SurroundingsError("no-nodes", f"No node answered:{bullet_list(grouped_by_reason(unreached))}", hint)
    for line in grouped_by_reason(unreached):
        context.progress.warn(f"Left out {line}.")
    return Survey(tuple(nodes), unreached)


def _ask_node(launcher: Launcher, name: str, table: Table) -> Node:
    result = launcher.run(name, SCRIPT, launcher.timeout)
    if f"\n{_MARK}end\n" not in result.stdout:
        raise SurroundingsError("no-nodes", why_no_answer(result, launcher.timeout))
    node = parse_answer(name, result.stdout, table)
    if not node.machine.gpus and launcher.promises_gpu(name, has_smi=bool(node.smi_said)):
        why = node.smi_said or "it has no nvidia-smi"
        raise SurroundingsError("no-nodes", f"it should have a GPU, and shows none ({why})")
    log.debug("decided: the node %s has %s", name, node.machine)
    return node


def parse_answer(name: str, text: str, table: Table) -> Node:
    """Read what SCRIPT printed. What a shell's start-up files print before it is ignored."""
    _, *titles_and_bodies = re.split(rf"\n{_MARK}(.*)\n", text)
    sections = dict(zip(titles_and_bodies[::2], titles_and_bodies[1::2], strict=True))
    system, _, cpu = sections.get("system", "").strip().partition(" ")
    platform = platform_of(system, cpu)
    glibc = glibc_of(sections.get("glibc", ""))
    if not platform or not glibc:
        message = f"It is not Linux with glibc on x86_64 or aarch64: {system[:40]} {cpu[:40]}."
        raise InputError("unsupported-platform", message)

    def smi(query: str) -> process.ProcessResult:
        status = sections.get(f"{query} status", "").strip()
        return process.ProcessResult(
            int(status) if re.fullmatch(r"[0-9]{1,3}", status) else 1, sections.get(query, ""), ""
        )

    notes: list[str] = []
    module = readers.module_version(sections.get("module", "").splitlines())
    reading = readers.read_smi(smi, module, notes) or readers.read_models(module, sections.get("models", ""), notes)
    has_smi = smi(readers.SMI_QUERIES[0]).status != process.CANNOT_START
    devices = sections.get("devices", "").split()
    return Node(
        name=name,
        machine=machine_from_reading(table, platform, glibc, reading, wsl="dev/dxg" in devices),
        cpu=cpu_key(sections.get("cpu", "")),
        may_have_gpu=bool(devices),
        smi_said=notes[0][:200] if has_smi and not reading else "",
    )


def why_no_answer(result: process.ProcessResult, seconds: float) -> str:
    """Say in a line why srun or ssh brought no answer."""
    _, was_started, since_start = result.stderr.rpartition("has been allocated resources")
    if not was_started and re.search("queued and waiting|Requested nodes are busy", since_start):
        return f"it was busy with other jobs for {seconds:g} s"
    if result.timed_out:
        return f"it did not answer in {seconds:g} s"
    lines = [line.strip().rstrip(".") for line in since_start.strip().splitlines()]
    telling = [line for line in lines if not re.search(r"Force Terminated|revoked|step aborted", line)]
    return "; ".join(telling[-2:])[:300] or result.why_it_failed()


def grouped_by_reason(unreached: Mapping[str, str]) -> list[str]:
    """Return a line for each reason, after the names of the nodes that it holds for."""
    names: dict[str, list[str]] = {}
    for name, reason in unreached.items():
        names.setdefault(reason, []).append(name)
    return [f"{short_list(nodes)}: {reason}" for reason, nodes in names.items()]
