"""Gather Python's tracebacks from a log's lines, as Python, rich, IPython and pytest print them."""

from __future__ import annotations

import io
import re
from collections import deque
from dataclasses import dataclass, field

from dsenv.util.log_lines import Line, interesting_lines, words_of

# A line that is part of a traceback holds all the words of one of these, or states an error, or closely follows one.
WORD_SETS = (
    "file line",
    "py: in",
    "py in",
    "traceback",
    "traceback:",
    "ignored",
    "cell in",
    "ipython input",
    "no module named",
)
_FRAME = re.compile(
    r"""File ["'](?P<file>[^"']{1,400})["'], line \d+(?:, in (?P<function>\S+))?"""
    r"|^(?:File )?(?P<file2>\S{1,400}\.py)(?::\d+[,:]?)? in (?P<function2>[\w<>.]+)"
    r"|^File (?P<file3>\S{1,400}\.py):\d+$"
    r"|^(?P<file4>Cell In ?\[|<ipython-input)"
)
_EXCEPTION = re.compile(
    r"(?:[\w.]{1,80}\.)?((?:[A-Z]\w{0,60})?(?:Error|Exception|NotFound|Conflict))(?:[:\uff1a] *(.*))?$"
)
_OF_PYTHON_M = re.compile(
    r".{0,300}python[\d.]*: (?:Error while finding module .{1,200}\(ModuleNotFoundError: )?(No module named)"
)
_LOGGER = re.compile(r"^(?:ERROR|CRITICAL|\[)[^\]]{0,100}\] +")
_MARKED_SOURCE = re.compile(r"^(?:❱|-+>) *\d+[ │]*")
# These only say that another process has failed.
_WRAPPERS = re.compile(r"ChildFailed|CalledProcess|ProcessRaised|ProcessExited|Signal|RayActor|ActorDied|BrokenPipe")
_WIDEST = 1000
_MOST_FRAMES = 60
_MOST_FAILURES = 12
_MOST_RANKS = 64
_MESSAGE_LINES = 4
_LONGEST_GAP = 200  # between a traceback's last frame and its error


@dataclass
class Frame:
    file: str
    function: str
    source: str = ""


@dataclass
class Failure:
    """An exception that ended a program, or that led to one that did."""

    kind: str
    message: str
    frames: list[Frame]  # the outermost first
    quote: str
    was_handled: bool = False  # the next one was raised while this one was being dealt with
    is_explained: bool = False  # a signature names its cause

    @property
    def is_wrapper(self) -> bool:
        return bool(_WRAPPERS.match(self.kind))


@dataclass
class _Stream:
    """What one process has printed of its latest traceback."""

    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MOST_FRAMES))
    seen_at: int = 0  # the line of its last frame
    is_ignored: bool = False
    failure: Failure | None = None
    more_lines: int = 0  # that may still belong to the failure's message


def failures_in(output: str) -> list[Failure]:
    """Return the distinct exceptions in a program's output, in order."""
    failures: list[Failure] = []
    reader = TracebackReader(failures)
    word_sets = [frozenset(words_of(words).split()) for words in WORD_SETS]
    for line in interesting_lines(io.BytesIO(f"{output}\nthe end".encode(errors="replace")), "The output", word_sets):
        reader.read(line, line.text)
    return failures


class TracebackReader:
    def __init__(self, failures: list[Failure]) -> None:
        """Each distinct failure is added to `failures`."""
        self.failures = failures
        self._streams: dict[str, _Stream] = {}

    def read(self, line: Line, quote: str) -> Failure | None:
        """Take in a line. Return the failure whose message it is a part of, if any."""
        if len(self._streams) > _MOST_RANKS:
            self._streams.clear()
        rank = re.search(r"(?:rank|default) ?\d+|pid=\d+|^\s*\d+: ", line.prefix)
        stream = self._streams.setdefault(rank[0] if rank else "", _Stream())
        text = _LOGGER.sub("", line.bare)[:_WIDEST]
        text = _OF_PYTHON_M.sub(r"ModuleNotFoundError: \1", text) if "No module named" in text else text
        if line.number - stream.seen_at > _LONGEST_GAP:
            stream.frames.clear()
        if self._read_heading(stream, text) or self._read_frame(stream, text, line.number):
            stream.more_lines = 0
        elif (found := _EXCEPTION.match(text)) and (found[2] is not None or stream.frames):
            self._start_failure(stream, Failure(found[1], found[2] or "", list(stream.frames), quote))
            return stream.failure
        elif stream.failure and stream.more_lines:
            stream.more_lines -= 1
            stream.failure.message += f"\n{text}"
            return stream.failure
        elif stream.frames and (_MARKED_SOURCE.match(text) or not stream.frames[-1].source):
            stream.frames[-1].source = _MARKED_SOURCE.sub("", text)
        return None

    def _read_heading(self, stream: _Stream, text: str) -> bool:
        if "Traceback (most recent call" in text:
            stream.frames.clear()
        elif text.startswith(("Exception ignored", "Error in atexit")):
            stream.is_ignored = True
        elif text.startswith("During handling of the above"):
            if stream.failure:
                stream.failure.was_handled = True
        else:
            return text.startswith("The above exception was")
        return True

    def _read_frame(self, stream: _Stream, text: str, number: int) -> bool:
        found = _FRAME.search(text)
        if found:
            file = found["file"] or found["file2"] or found["file3"] or "<notebook>"
            function = found["function"] or found["function2"] or "<module>"
            stream.frames.append(Frame(re.sub(r"\\+", "/", file), function.rpartition(".")[2].strip("_")))
            stream.seen_at = number
        return bool(found)

    def _start_failure(self, stream: _Stream, failure: Failure) -> None:
        """Each rank prints the same error, and a report often has it in its title too. The one with frames counts."""
        stream.failure, stream.more_lines = failure, _MESSAGE_LINES
        stream.frames.clear()
        if stream.is_ignored:
            stream.is_ignored = False
            return
        for place, earlier in enumerate(self.failures):
            if (earlier.kind, earlier.message.partition("\n")[0]) == (failure.kind, failure.message):
                if failure.frames and not earlier.frames:
                    self.failures[place] = failure
                return
        if len(self.failures) < _MOST_FAILURES:
            self.failures.append(failure)
