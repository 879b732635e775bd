"""Read a paste of any size in one pass and flat memory, and hand on only the lines worth a closer look."""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from dsenv.errors import InputError

_CHUNK = 1 << 20
_WIDEST = 4000  # a longer line is read in overlapping pieces, which bounds what any pattern can cost
_OVERLAP = 400
_SAME_SHAPE = 40  # a training log repeats a few lines with other numbers
_MOST_SHAPES = 20_000
_FOLLOWING = 4  # lines after an interesting one may need no word of their own

_COLOUR = re.compile(r"(?:\x1b|\ufffd|\^\[|\\x1b|\\033)\[[0-9;?]{0,20}[A-Za-z]|\[\d{1,2}(?:;\d{1,2}){0,3}m")
_PREFIX = re.compile(
    r"(?:\s|>|│|e\s{2}|\[(?:rank|default) ?\d+\]:?|\[\d+,\d+\]<std\w+>:|\[pip3?\]|\[conda\]|#\d+ \d+\.\d+ "
    r"|\d{1,5}: "
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[ t]\d\d:\d\d:\d\d[\d.,:+z-]{0,16}\]?|\[\d\d:\d\d:\d\d\]"
    r"|\([\w ]{1,40}pid=\d+[^)]{0,60}\)"
    r"|(?:node|worker|gpu|host|localhost)[\w.-]{0,40}: (?=\S)|\d+\.\d+\.\d+\.\d+: ){0,12}"
)
_OUTPUT = re.compile(r"\w\w|^\W*\d")  # not a closing fence, nor ^C
_FOLD = str.maketrans(
    dict.fromkeys("_*`\\\u200b") | dict.fromkeys("\u2018\u2019", "'") | dict.fromkeys("\u201c\u201d", '"')
)
# Leaves only words: letters and +, in lower case. A final colon stays, as "error:" says much more than "error".
_KEPT = b"abcdefghijklmnopqrstuvwxyz+:\n"
_TO_WORDS = bytes(byte if byte in _KEPT else 32 for byte in bytes(range(256)).lower())
_DROPPED = b"0123456789_*`\\"


@dataclass(frozen=True)
class Line:
    number: int
    text: str  # as it was pasted, without colours
    folded: str
    words: frozenset[bytes]
    last: bool = False


def words_of(text: str) -> bytes:
    return text.encode(errors="replace").translate(_TO_WORDS, _DROPPED).replace(b":", b": ")


def _line(number: int, text: str, words: Iterable[bytes], last: bool = False) -> Line:
    lowered = text.lower()
    prefix = _PREFIX.match(lowered)
    folded = " ".join(lowered[prefix.end() if prefix else 0 :].translate(_FOLD).split())
    return Line(number, text.strip(), folded, frozenset(words), last)


def _blocks(stream: BinaryIO, origin: str) -> Iterator[str]:
    """Whole lines, about a megabyte at a time."""
    raw = stream.read(_CHUNK)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(raw))(errors="replace")
    rest, first = "", True
    while raw:
        text = decoder.decode(raw)
        head = text[:4096]
        # A log from a shared filesystem can have holes of NULs, but does not start with control characters.
        if first and len(re.findall("[\0-\x06\x0e-\x19\ufffd]", head)) > max(3, len(head) // 20):
            raise InputError(
                "not-text", f"{origin} is not text.", "Give the log itself; unpack it if it is compressed."
            )
        text, first = rest + text, False
        cut = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1 or max(0, len(text) - _OVERLAP)
        yield text[:cut]
        rest, raw = text[cut:], stream.read(_CHUNK)
    yield rest + decoder.decode(b"", True)


def interesting_lines(stream: BinaryIO, origin: str, wanted: Collection[frozenset[bytes]]) -> Iterator[Line]:
    """The lines that hold a `wanted` set of words, end in a colon, or closely follow such a line.

    The last line of output comes once more at the end.
    """
    by_word: dict[bytes, list[frozenset[bytes]]] = {}
    for words in wanted:
        by_word.setdefault(max(words, key=len), []).append(words)
    keys, seen = frozenset(by_word), Counter[int]()

    def is_wanted(shape: bytes) -> bool:
        present = shape.split()
        return not keys.isdisjoint(present) and any(
            words.issubset(present) for key in keys.intersection(present) for words in by_word[key]
        )

    number, follow, last = 0, 0, (0, "")
    for block in _blocks(stream, origin):
        block = block.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").removesuffix("\n")
        if not block:
            continue
        if "[" in block:
            block = _COLOUR.sub("", block)
        texts = block.split("\n")
        for at, shape in enumerate(words_of(block).split(b"\n")):
            text = texts[at]
            if seen.get(hash(shape), 0) < _SAME_SHAPE and (is_wanted(shape) or text.endswith(":")):
                seen[hash(shape)] += 1
                follow = _FOLLOWING
            elif follow:
                follow -= 1
            else:
                continue
            for start in range(0, len(text), _WIDEST - _OVERLAP):
                piece = text[start : start + _WIDEST]
                yield _line(number + at + 1, piece, words_of(piece).split())
        final = next((at for at in reversed(range(len(texts))) if _OUTPUT.search(texts[at][:_WIDEST])), None)
        last = last if final is None else (number + final + 1, texts[final][-_WIDEST:])
        number += len(texts)
        if len(seen) > _MOST_SHAPES:
            seen.clear()
    if not last[1]:
        raise InputError(
            "empty-input", f"{origin} is empty.", "Paste the failing command's whole output, stderr included."
        )
    yield _line(*last, words_of(last[1]).split(), last=True)
