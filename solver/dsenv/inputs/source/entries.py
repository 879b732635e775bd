"""Find the scripts that a project trains with, and the DeepSpeed configs that go with them."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dsenv.errors import InputError
from dsenv.inputs.ds_config import read_ds_config
from dsenv.inputs.source.shell import commands_in
from dsenv.inputs.source.tree import Tree

_MOST_TEXTS = 1500  # files that are searched for commands, and scripts that are looked into
_LARGEST_CONFIG = 1 << 15  # bytes. A larger file holds data.
_LAUNCH = re.compile(r"\b(deepspeed|torchrun|accelerate|python[\d.]*|srun)\b[^\0]*?(\.py\b| -m )")
_DISTRIBUTED = re.compile(r"\b(deepspeed|torchrun|accelerate|torch\.distributed)\b")
_FOR_TRAINING = re.compile(r"(?i)train|fine_?tun|(\b|_)(sft|rlhf|grpo|dpo|ppo|rl|distill)(\b|_)")
_TRAINS = re.compile(r"deepspeed\.initialize|rainer\.(train|fit)\(|\.backward\(|Trainer\(")
_IS_RUN = re.compile(r"""__name__ *== *["']__main__["']|parse_args""")
_ASIDE = re.compile(
    r"(?i)(^|/)(tests?|docs?|third_?party|benchmarks?|legacy|deprecated|evals?|evaluations?)/"
    r"|(^|/)(test_[^/]*|eval[^/]*|setup\.py)$"
)
_EXAMPLE = re.compile(r"(?i)(^|/)(examples?|recipes|tutorials?|tools|demos?)/")
_LOOKS_LIKE_CONFIG = re.compile(r"zero_optimization|train_micro_batch_size_per_gpu|distributed_type\W+DEEPSPEED")
_CONFIG = re.compile(r"[\w./-]+\.(?:h?json|ya?ml)\b")


@dataclass(frozen=True)
class Launch:
    script: str
    command: str
    place: str  # the file that has the command


@dataclass(frozen=True)
class Scripts:
    tree: Tree

    @cached_property
    def launches(self) -> list[Launch]:
        """The commands in the project's pages and shell scripts that start one of its scripts."""
        launches = []
        for place in self._texts:
            for _, words in commands_in(self.tree.text(place), _LAUNCH):
                for script in _scripts_named(words):
                    if found := self.tree.find(script, place):
                        launches.append(Launch(found, " ".join(words), place))
        return launches

    @cached_property
    def _texts(self) -> list[str]:
        return [file for file in self.tree.files if file.endswith((".md", ".sh", ".slurm", ".sbatch"))][:_MOST_TEXTS]

    def scores(self) -> dict[str, float]:
        """Return each script that seems to train, the likeliest first, with the weight of the signs for that."""
        by_script = defaultdict(list)
        for launch in self.launches:
            by_script[launch.script].append(launch)
        python_files = [file for file in self.tree.files if file.endswith(".py") and not _ASIDE.search(file)]
        likely = [
            file
            for file in python_files
            if file in by_script or "/" not in file or _FOR_TRAINING.search(file.rpartition("/")[2])
        ]
        scores = {file: self._score(file, by_script[file]) for file in likely[:_MOST_TEXTS]}
        return {file: scores[file] for file in sorted(scores, key=lambda file: -scores[file]) if scores[file] > 0}

    def _score(self, file: str, launches: list[Launch]) -> float:
        text = self.tree.text(file)
        is_named, trains = bool(_FOR_TRAINING.search(file.rpartition("/")[2])), bool(_TRAINS.search(text))
        commands = " ".join(launch.command for launch in launches)
        with_deepspeed = bool(re.search(r"(?i)deepspeed|zero_?[0-3]", commands)) or "deepspeed.initialize" in text
        is_in_a_package = (self.tree.root / file).with_name("__init__.py").exists() and "/" in file
        is_run = launches or _IS_RUN.search(text) or not is_in_a_package
        is_distributed = bool(_DISTRIBUTED.search(commands))
        if not is_run or not (is_named or trains or with_deepspeed or is_distributed):
            return 0
        signs = (
            (3, with_deepspeed),
            (2, is_distributed),
            (2, is_named),
            (2, trains),
            (1, bool(launches)),
            (1, any("/" not in launch.place for launch in launches)),
            (-3, bool(_EXAMPLE.search(file))),
        )
        score = sum(weight for weight, is_there in signs if is_there)
        return max(0.01, score + min(len(launches), 20) / 20 - file.count("/") / 10)

    def ds_config(self, entries: list[str]) -> str | None:
        """Return the config that the entries' commands name most often, or else the project's other files."""
        launches = [launch for launch in self.launches if launch.script in entries]
        named = Counter(file for launch in launches for file in self._files_in(launch.command, launch.place))
        through = [file for file in (*named, *entries) if not _is_config(self.tree, file)]
        indirect = Counter(other for file in through for other in self._files_in(self.tree.text(file), file))
        for counts in (named, indirect):
            if best := next((file for file, _ in counts.most_common() if _is_config(self.tree, file)), None):
                return best
        others = [*self._texts, *(file for file in self.tree.files if file.endswith((".yaml", ".yml")))]
        lines = [(line, file) for file in others[:_MOST_TEXTS] for line in _lines_about_deepspeed(self.tree.text(file))]
        anywhere = Counter(found for line, file in lines for found in self._files_in(line, file))
        return next((file for file, _ in anywhere.most_common(20) if _is_config(self.tree, file)), None)

    def _files_in(self, text: str, place: str) -> Iterator[str]:
        return filter(None, (self.tree.find(written, place) for written in _CONFIG.findall(text)))


def find_ds_configs(base: Path) -> list[str]:
    """Return the DeepSpeed configs under `base`. The search is short, as that may be any folder."""
    tree = Tree.of(base, may_be_large=True, most_entries=5_000)
    named = [file for file in tree.files if file.endswith((".json", ".hjson", ".yaml", ".yml"))]
    small = [file for file in named if os.path.isfile(base / file) and os.path.getsize(base / file) < _LARGEST_CONFIG]
    return [file for file in small if _is_config(tree, file)]


def _is_config(tree: Tree, file: str) -> bool:
    if file.endswith(".py") or not _LOOKS_LIKE_CONFIG.search(tree.text(file)):
        return False
    try:
        read_ds_config(file, tree.root)
    except InputError:
        return False
    return True


def _scripts_named(words: list[str]) -> Iterator[str]:
    """Yield the first script, as a path. A later one is an argument of that."""
    for before, word in zip(["", *words], words, strict=False):
        if before in ("-m", "--module") and not word.startswith(("torch.", "accelerate.", "deepspeed.")):
            yield word.replace(".", "/") + ".py"
            return
        if word.endswith(".py"):
            yield re.sub(r".*[})]|^\$\w+", "", word)
            return


def _lines_about_deepspeed(text: str) -> list[str]:
    return [line.partition("#")[0] for line in text.splitlines() if "deepspeed" in line] if "deepspeed" in text else []
