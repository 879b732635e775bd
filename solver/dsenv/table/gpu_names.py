"""Find the GPU model that a name means, as drivers, clouds and people spell it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dsenv.model.machine import Gpu

# Letters that name an edition or a vGPU profile of the same chip, as in A100D-80C, H100XM and RTX 3050Ti.
_EDITION = re.compile(r"(?<=\d\d)([cdehlpx]|dx|xm|ti)$")


def models_named(models: Sequence[Gpu], name: str) -> list[Gpu]:
    """Return the one model that `name` means, or all that it may mean if they differ, or none."""
    words = _words(name)
    plain = [_EDITION.sub("", word) for word in words]
    return _held_in(models, words) or _short_for(models, words) or _held_in(models, plain) or _short_for(models, plain)


def _held_in(models: Sequence[Gpu], words: list[str]) -> list[Gpu]:
    """Return the longest model name among the words: "NVIDIA A100-SXM4-80GB" is an A100."""
    runs = {"".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, len(words) + 1)}
    return _longest([gpu for gpu in models if "".join(_words(gpu.name)) in runs])


def _short_for(models: Sequence[Gpu], words: list[str]) -> list[Gpu]:
    """People leave out the first word: "4090", "a6000". Three generations have an "RTX 6000"."""
    typed = "".join(word for word in words if word not in ("nvidia", "geforce"))
    matches = [gpu for gpu in models if typed and "".join(_words(gpu.name)[1:]) == typed]
    if matches and len(rest := set(_words(matches[0].name)[1:])) > 1:
        namesakes = [gpu for gpu in models if rest <= set(_words(gpu.name))]
        matches += [gpu for gpu in namesakes if gpu.capability != matches[0].capability]
    return matches if len({gpu.capability for gpu in matches}) > 1 else _longest(matches)


def _longest(models: list[Gpu]) -> list[Gpu]:
    return [max(models, key=lambda gpu: len(gpu.name))] if models else []


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
