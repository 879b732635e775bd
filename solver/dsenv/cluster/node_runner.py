"""Run the proof's probe on a node, through Slurm or ssh."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from dsenv.cluster.launcher import Launcher
from dsenv.cluster.survey import why_no_answer
from dsenv.errors import SurroundingsError
from dsenv.util import process

# The script's own first and last lines tell a build that failed from a node that was lost.
_STARTED = "==== dsenv started"
_ENDED = "==== dsenv ended "


@dataclass(frozen=True)
class NodeRunner:
    launcher: Launcher
    name: str
    may_have_gpu: bool
    must_have_gpu: bool

    def run(self, command: Sequence[str], stdin: str, seconds: float) -> process.ProcessResult:
        """Return the command's result. Raise a SurroundingsError if the node was not reached, or was lost."""
        queue_seconds = self.launcher.timeout
        result = self.launcher.run(self.name, _script(command, stdin), seconds + queue_seconds, compiles=True)
        _, has_started, since_start = result.stdout.partition(f"{_STARTED}\n")
        output, has_ended, status_line = since_start.rpartition(f"\n{_ENDED}")
        if not has_ended:
            why = why_no_answer(result, queue_seconds + seconds if result.timed_out else queue_seconds)
            raise SurroundingsError("no-nodes", f"it was lost during the proof: {why}" if has_started else why)
        status = int(status_line.split()[0])
        if 128 < status < 160:  # the shell's way to say that a signal ended it
            status = 128 - status
        return process.ProcessResult(status, output, "")


def _script(command: Sequence[str], stdin: str) -> str:
    python = shlex.quote(command[0])
    return f"""\
echo '{_STARTED}'
scratch=$(mktemp -d) && : >"$scratch/x" && chmod +x "$scratch/x" || exit
[ -x "$scratch/x" ] || {{ rm -r "$scratch"; scratch=$(mktemp -d "$HOME/.dsenv-XXXXXX"); }} # /tmp is noexec
cd "$scratch" || exit
trap 'rm -rf "$scratch"' EXIT; trap exit HUP INT PIPE TERM
[ -x {python} ] || echo "error: "{python}" is not on this node. Its filesystem must be shared."
unset PYTHONHOME
{shlex.join(command)} <<'END_OF_PROBE'
{stdin}END_OF_PROBE
printf '\\n%s\\n' "{_ENDED}$?\""""
