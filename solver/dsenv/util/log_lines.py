"""Read a log of any size in one pass and flat memory, and hand on only the lines that are worth a closer look."""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from dsenv.errors import InputError

_CHUNK = 1 << 20
_WIDEST = 4000  # a longer line is read in overlapping pieces, which bounds what any pattern can cost
_OVERLAP = 400
_MOST_REPEATS = 40  # of lines with the same words: a training log repeats a few with other numbers
_MOST_COUNTED = 20_000
_FOLLOWING = 4  # so many lines after an interesting one need no word of their own

_COLOUR = re.compile(r"(?:\x1b|\ufffd|\^\[|\\x1b|\\033)\[[0-9;?]{0,20}[A-Za-z]|\[\d{1,2}(?:;\d{1,2}){0,3}m")
# What launchers, loggers and quoting put before a line: ranks, times, hosts and marks.
_PREFIX = re.compile(
    r"(?:\s|>|│|e\s{2}|\[(?:rank|default) ?\d+\]:?|\[\d+,\d+\]<std\w+>:|\[pip3?\]|\[conda\]|#\d+ \d+\.\d+ "
    r"|\d{1,5}: "
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[ t]\d\d:\d\d:\d\d[\d.,:+z-]{0,16}\]?|\[\d\d:\d\d:\d\d\]"
    r"|\([\w ]{1,40}pid=\d+[^)]{0,60}\)"
    r"|(?:node|worker|gpu(?!s?:)|host|localhost)[\w.-]{0,40}: (?=\S)|\d+\.\d+\.\d+\.\d+: ){0,12}",
    re.IGNORECASE,
)
_IS_OUTPUT = re.compile(r"\w\w|^\W*\d")  # not a closing fence, nor ^C
_NOT_TEXT = re.compile("[\0-\x06\x0e-\x19\ufffd]")
# Removes what Markdown eats, and straightens quotes.
_FOLD = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "_*`\\\u200b")
# Leaves only words: letters and +, in lower case. A final colon stays, as "error:" says much more than "error".
_WORD_BYTES = b"abcdefghijklmnopqrstuvwxyz+:\n"
_TO_WORDS = bytes(byte if byte in _WORD_BYTES else ord(" ") for byte in bytes(range(256)).lower())
_DROPPED = b"0123456789_*`\\"


@dataclass(frozen=True)
class Line:
    number: int
    text: str  # as it was pasted, without colours
    folded: str  # what patterns are matched against: lower case, single spaces, no prefix
    words: frozenset[bytes]
    last: bool = False
    prefix: str = ""  # what a launcher or a logger has put before it

    @property
    def bare(self) -> str:
        """The line in its own case, without its prefix, and without what Markdown or a box has added."""
        return " ".join(self.text[len(self.prefix) :].split()).replace("\\_", "_").strip("│ *`")


def words_of(text: str) -> bytes:
    """Return the text with everything but its words turned into spaces. Line ends stay."""
    return text.encode(errors="replace").translate(_TO_WORDS, _DROPPED).replace(b":", b": ")


def interesting_lines(stream: BinaryIO, origin: str, word_sets: Collection[frozenset[bytes]]) -> Iterator[Line]:
    """Yield the lines that hold all the words of one of `word_sets`, state an error or end in a colon, and those
    that closely follow such a line.

    The last line of output comes once more at the end, marked as `last`.
    """
    sieve = _Sieve(word_sets)
    lines_before = 0
    last: Line | None = None
    for block in _blocks(stream, origin):
        texts = block.split("\n")
        for index in sieve.interesting(texts, words_of(block).split(b"\n")):
            for start in range(0, len(texts[index]), _WIDEST - _OVERLAP):
                yield _line(lines_before + index + 1, texts[index][start : start + _WIDEST])
        for index in reversed(range(len(texts))):
            if _IS_OUTPUT.search(texts[index][:_WIDEST]):
                last = _line(lines_before + index + 1, texts[index][-_WIDEST:], last=True)
                break
        lines_before += len(texts)
    if last is None:
        hint = "Paste the failing command's whole output, stderr included."
        raise InputError("empty-input", f"{origin} is empty.", hint)
    yield last


def _line(number: int, text: str, *, last: bool = False) -> Line:
    text = text.strip()
    prefix = found[0] if (found := _PREFIX.match(text + " ")) else ""
    folded = " ".join(text[len(prefix) :].lower().translate(_FOLD).split())
    return Line(number, text, folded, frozenset(words_of(text).split()), last, prefix)


class _Sieve:
    """Tells from its words alone whether a line is worth a look, which is far quicker than any pattern."""

    def __init__(self, word_sets: Collection[frozenset[bytes]]) -> None:
        self._by_longest_word: dict[bytes, list[frozenset[bytes]]] = defaultdict(list)
        for words in word_sets:
            self._by_longest_word[max(words, key=len)].append(words)
        self._longest_words = frozenset(self._by_longest_word)
        self._repeats: Counter[int] = Counter()
        self._still_following = 0

    def interesting(self, texts: list[str], words: list[bytes]) -> Iterator[int]:
        """Yield the indexes of the lines to look at, given each line's text and `words_of` it."""
        for index, of_line in enumerate(words):
            is_fresh = self._repeats.get(hash(of_line), 0) < _MOST_REPEATS
            if is_fresh and (self._has_a_word_set(of_line.split()) or _is_error_or_heading(texts[index], of_line)):
                self._repeats[hash(of_line)] += 1
                self._still_following = _FOLLOWING
                yield index
            elif self._still_following:
                self._still_following -= 1
                yield index
        if len(self._repeats) > _MOST_COUNTED:
            self._repeats.clear()

    def _has_a_word_set(self, words: list[bytes]) -> bool:
        for word in self._longest_words.intersection(words):
            for word_set in self._by_longest_word[word]:
                if word_set.issubset(words):
                    return True
        return False


def _is_error_or_heading(text: str, words: bytes) -> bool:
    return text.endswith(":") or b"error: " in words or b"exception: " in words or "Error\uff1a" in text


def _blocks(stream: BinaryIO, origin: str) -> Iterator[str]:
    """Yield whole lines, about a megabyte at a time, with Unix line ends and without colours."""
    rest = ""
    for chunk in _decoded_chunks(stream, origin):
        text = rest + chunk
        # A final \r may be the first half of a line end. A line without any end is cut where it has to be.
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1 or max(0, len(text) - _OVERLAP)
        rest = text[end:]
        if block := _cleaned(text[:end]):
            yield block
    if block := _cleaned(rest):
        yield block


def _cleaned(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").replace("\xa0", " ").removesuffix("\n")
    return _COLOUR.sub("", text) if "[" in text else text


def _decoded_chunks(stream: BinaryIO, origin: str) -> Iterator[str]:
    raw = stream.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(raw))(errors="replace")
    text = decoder.decode(raw)
    # A log from a shared filesystem can have holes of NULs, but does not start with control characters.
    head = text[:4096]
    if len(_NOT_TEXT.findall(head)) > max(3, len(head) // 20):
        raise InputError("not-text", f"{origin} is not text.", "Give the log itself; unpack it if it is compressed.")
    yield text
    while raw := stream.read(_CHUNK):
        yield decoder.decode(raw)
