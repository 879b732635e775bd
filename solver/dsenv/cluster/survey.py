"""Learn what each node of a cluster is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dsenv.cluster.launcher import Launcher
from dsenv.errors import DsenvError, InputError, SurroundingsError
from dsenv.machine import readers
from dsenv.machine.detect import machine_from_reading
from dsenv.machine.host import DEVICE_FILES, glibc_of, platform_of
from dsenv.model.machine import Machine
from dsenv.runtime.hook import cpu_key
from dsenv.table.model import Table
from dsenv.util import process
from dsenv.util.progress import Progress
from dsenv.util.text import short_list
from dsenv.util.threads import in_parallel

AT_ONCE = 64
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
    unreached: Mapping[str, str]  # why, by name

    @property
    def machines(self) -> tuple[Machine, ...]:
        """Equal nodes are one machine, which names them."""
        names: dict[Machine, list[str]] = {}
        for node in self.nodes:
            names.setdefault(node.machine, []).append(node.name)
        return tuple(replace(machine, nodes=tuple(nodes)) for machine, nodes in names.items())


def parse_answer(name: str, text: str, table: Table) -> Node:
    """What a shell's start-up files print before it is ignored."""
    pieces = re.split(rf"\n{_MARK}(.*)\n", text)
    parts = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    system, _, cpu = parts.get("system", "").strip().partition(" ")
    platform, glibc = platform_of(system, cpu), glibc_of(parts.get("glibc", ""))
    if not platform or not glibc:
        raise InputError(
            "unsupported-platform", f"It is not Linux with glibc on x86_64 or aarch64: {system[:40]} {cpu[:40]}."
        )

    def smi(fields: str) -> process.Result:
        status = parts.get(f"{fields} status", "").strip()
        return process.Result(int(status) if re.fullmatch(r"[0-9]{1,3}", status) else 1, parts.get(fields, ""), "")

    notes: list[str] = []
    module = readers.module_version(parts.get("module", "").splitlines())
    reading = readers.read_smi(smi, module, notes) or readers.read_models(module, parts.get("models", ""), notes)
    devices = parts.get("devices", "").split()
    machine = machine_from_reading(table, platform, glibc, reading, wsl="dev/dxg" in devices)
    smi_said = "" if reading or smi(readers.SMI_QUERIES[0]).status == process.CANNOT_START else notes[0][:200]
    return Node(name, machine, cpu_key(parts.get("cpu", "")), bool(devices), smi_said)


def why_no_answer(result: process.Result, seconds: float) -> str:
    _, started, since = result.stderr.rpartition("has been allocated resources")
    if not started and re.search("queued and waiting|Requested nodes are busy", since):
        return f"it was busy with other jobs for {seconds:g} s"
    if result.timed_out:
        return f"it did not answer in {seconds:g} s"
    said = [
        line for line in since.strip().splitlines() if not re.search(r"Force Terminated|revoked|step aborted", line)
    ]
    return "; ".join(line.strip().rstrip(".") for line in said[-2:])[:300] or result.why_it_failed()


def survey(launcher: Launcher, seconds: float, table: Table, progress: Progress) -> Survey:
    """A node that is down or slow is reported, and holds up no other."""
    problems = dict(launcher.nodes)
    asked = [name for name, problem in problems.items() if not problem]

    def ask(name: str) -> Node | None:
        result = launcher.run(name, SCRIPT, seconds)
        advance(1)
        if f"\n{_MARK}end\n" not in result.stdout:
            problems[name] = why_no_answer(result, seconds)
            return None
        try:
            node = parse_answer(name, result.stdout, table)
        except DsenvError as error:
            problems[name] = error.message.rstrip(".")
            return None
        if not node.machine.gpus and launcher.promises_gpu(name, has_smi=bool(node.smi_said)):
            problems[name] = f"it should have a GPU, and shows none ({node.smi_said or 'it has no nvidia-smi'})"
            return None
        return node

    with progress.step(f"Asking {len(asked)} nodes", len(asked)) as advance:
        nodes = tuple(filter(None, in_parallel(ask, asked, AT_ONCE)))
    unreached = {name: problem for name, problem in problems.items() if problem}
    if not nodes:
        lines = "".join(f"\n  - {line}" for line in by_reason(unreached))
        hint = "--launcher-args passes options to srun or ssh, and --node-timeout gives busy nodes more time."
        raise SurroundingsError("no-nodes", f"No node answered:{lines}", hint)
    for line in by_reason(unreached):
        progress.warn(f"Left out {line}.")
    return Survey(nodes, unreached)


def by_reason(unreached: Mapping[str, str]) -> list[str]:
    reasons = dict.fromkeys(unreached.values())
    return [f"{short_list([name for name in unreached if unreached[name] == why])}: {why}" for why in reasons]
