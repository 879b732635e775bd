"""Decide which training runs prove an environment, and with which configs."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.version import Version

from dsenv.lock.faults import broken_rules
from dsenv.lock.model import Lock
from dsenv.proof.checks import frameworks
from dsenv.proof.checks.job import Check
from dsenv.proof.checks.training import Run
from dsenv.proof.installed import Installed
from dsenv.proof.jobs import Device
from dsenv.proof.project import ProjectToProve
from dsenv.proof.training.scale_down import default_configs, scale_down
from dsenv.table.model import Table
from dsenv.table.settings import DsConfig


@dataclass(frozen=True)
class PlannedCheck:
    check: Check
    subjects: tuple[str, ...]  # the packages that it is about
    config_file: str = ""  # the user's file that it trains with
    control: Check | None = None  # the same run with dsenv's own config


@dataclass(frozen=True)
class TrainingPlan:
    table: Table
    lock: Lock
    project: ProjectToProve
    installed: Installed
    device: Device
    gaps: list[str] = field(default_factory=list)  # what `checks` has left out

    def checks(self) -> Iterator[PlannedCheck]:
        for framework, run in self._runs():
            subjects = tuple(name for name in (*run.needs, *run.uses) if name in self.installed.packages)
            check = Check(f"training with {run.title}", framework=framework, function=run.function)
            if not self.device.runs_deepspeed or "deepspeed" in self.project.skipped:
                if not run.is_deepspeed:
                    yield PlannedCheck(check, subjects)
                continue
            subjects = tuple(dict.fromkeys(("deepspeed", *subjects)))
            configs, left_out = self._scale_down(self._without_doubts(default_configs(run, self.device.ops)), run)
            control = replace(check, configs=configs)
            if not self.project.configs:
                self.gaps.extend(left_out)
                yield PlannedCheck(control, subjects)
            for file, config in self.project.configs.items():
                configs, left_out = self._scale_down([config], run)
                self.gaps.extend(f"{file}'s {setting}" for setting in left_out)
                with_file = replace(check, name=f"{check.name} and {file}", configs=configs)
                yield PlannedCheck(with_file, subjects, file, control)

    def _without_doubts(self, configs: list[DsConfig]) -> list[DsConfig]:
        """Leave out what the lock says goes wrong, and the project is not known to use. It counts as not proven."""
        rules = self.table.for_configs([]).packages.rules
        for rule, _ in broken_rules(self.lock, [rule for rule in rules if rule.severity == "doubt"]):
            # A fault that every config could have lies in the model, and the proof's model does not have it.
            configs = [config for config in configs if not rule.concerns(config)] or configs
            if not self.project.configs:
                self.gaps.append(f"what is known to go wrong: {rule.reason}")
        return configs

    def _scale_down(self, originals: Sequence[DsConfig], run: Run) -> tuple[list[DsConfig], list[str]]:
        """Return the configs that a run trains with, and each setting that they leave out."""
        torch = Version(self.lock.stack.torch)
        configs: list[DsConfig] = []
        left_out: list[str] = []
        for original in originals:
            scaled = scale_down(original, self.table, run, self.device, torch)
            configs += [config for config in scaled.configs if config not in configs]
            left_out += scaled.left_out
        return configs, left_out

    def _runs(self) -> Iterator[tuple[str, Run]]:
        """Yield the runs of every file in frameworks/ whose packages are there, and are not skipped."""
        for file in pkgutil.iter_modules(frameworks.__path__):
            runs: Sequence[Run] = importlib.import_module(f"{frameworks.__name__}.{file.name}").RUNS
            for run in runs:
                present = [name for name in (*run.needs, *run.uses) if name in self.installed.packages]
                if set(present).isdisjoint(run.needs):
                    continue
                if skipped := [name for name in present if name in self.project.skipped]:
                    self.gaps.append(f"training with {run.title}: {skipped[0]} is named in --skip-import")
                else:
                    yield file.name, run
