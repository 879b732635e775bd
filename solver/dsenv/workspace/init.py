"""`dsenv init`: write the manifest, from flags or from a lock."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from dsenv.context import Context
from dsenv.errors import InputError
from dsenv.inputs.manifest import (
    CONDA_FILES,
    ENVIRONMENTS,
    REQUEST_KEYS,
    REQUIREMENTS,
    TARGET_KEYS,
    default_files,
    find_manifest,
    laid_over,
    read_manifest,
)
from dsenv.inputs.read import read_inputs, recordable
from dsenv.inputs.root import MANIFEST, PYPROJECT, SETUP_FILES
from dsenv.lock.choose import DEFAULT
from dsenv.lock.file import LockFile
from dsenv.model.machine import Gpu, Target
from dsenv.model.profile import dump_profile
from dsenv.model.request import Request
from dsenv.workspace.edit.drafts import Drafts
from dsenv.workspace.edit.lists import editing, parse_document, shown
from dsenv.workspace.environment_requests import Flags, requests_from_lock

Keys = dict[str, Any]


class NewManifest:
    def __init__(self, context: Context, folder: Path, profiles: Sequence[str]) -> None:
        """`profiles` names the files of --machine, if those are the whole target."""
        self.profiles = profiles
        self.context = context
        self.folder = folder
        self.drafts = Drafts()

    def start(self, lock_file: Path, flags: Flags) -> list[Path]:
        """Write the manifest, or add the environment that `flags` names to it. Return the files that were written."""
        manifest = find_manifest(self.folder)
        if manifest and (not flags.env or flags.env in manifest.environments):
            what = f"the environment {flags.env}" if flags.env else "the project's settings"
            hint = "Edit it, or add an environment: dsenv init --env NAME --gpu auto"
            raise InputError("manifest-exists", f"{manifest.name} has {what} already.", hint)
        path = manifest.path if manifest else self._write_new(lock_file, flags)
        if manifest:
            self._add_environment(path, flags)
        for entry in read_manifest(path, self.drafts.texts).environments.values():  # what is wrong shows now
            read_inputs(entry.request, self.folder, "linux-64", None, self.drafts.texts)
        with self.drafts.saving():
            return list(self.drafts.texts)

    def _write_new(self, lock_file: Path, flags: Flags) -> Path:
        previous = LockFile(lock_file, self.context.progress).locks()
        env_requests = requests_from_lock(self.context, previous, replace(flags, request=Request()))
        own = {name: (lock.target, lock.request) for name, lock in previous.items()}
        own |= {name: (env_request.target, env_request.request) for name, env_request in env_requests.items()}
        tables = {}
        for name, (target, request) in own.items():
            if name in env_requests:
                request = laid_over(request, flags.request)
            keys = self._target_keys(target, name, is_given=name in env_requests) | self._request_keys(
                request, is_complete=bool(previous or request.entries)
            )
            tables[name or (DEFAULT if len(own) > 1 else "")] = keys
        common = _take_common(tables) if len(tables) > 1 else tables.pop("", {})
        path = self._place(needs_list=not (previous or flags.request.files or flags.request.entries))
        with editing(self.drafts, path, _top(path)) as table:
            table.update(common)
        for name, keys in tables.items():
            self._write_environment(path, name, keys)
        return path

    def _place(self, *, needs_list: bool) -> Path:
        """Return the manifest's file. A project that lists its requirements nowhere yet gets a pyproject.toml."""
        pyproject = self.folder / PYPROJECT
        # Beside a setup.py, a new [project] table would take the place of all that it says.
        usual = (PYPROJECT, REQUIREMENTS, *SETUP_FILES, *CONDA_FILES)
        if needs_list and not any((self.folder / name).exists() for name in usual):
            name = re.sub(r"[^a-z0-9]+", "-", self.folder.name.lower()).strip("-") or "project"
            self.drafts.write(pyproject, f'[project]\nname = "{name}"\nversion = "0.1.0"\ndependencies = []\n')
            return pyproject
        return pyproject if pyproject.exists() else self.folder / MANIFEST

    def _add_environment(self, path: Path, flags: Flags) -> None:
        """The machines at the top were the only environment so far, and now get a name."""
        assert flags.env
        [env_request] = requests_from_lock(self.context, {}, flags).values()
        keys = self._target_keys(env_request.target, flags.env, is_given=True) | self._request_keys(
            flags.request, is_complete=False
        )
        with editing(self.drafts, path, self._top_of(path)) as table:
            first = (
                None if ENVIRONMENTS in table else {key: table.pop(key).unwrap() for key in TARGET_KEYS if key in table}
            )
        if first is not None and flags.env != DEFAULT:
            self._write_environment(path, DEFAULT, first)
        self._write_environment(path, flags.env, keys)

    def _top_of(self, path: Path) -> tuple[str, ...]:
        return ("tool", "dsenv") if "tool" in parse_document(self.drafts, path) else _top(path)

    def _write_environment(self, path: Path, name: str, keys: Keys) -> None:
        row = tomlkit.inline_table()
        row.update(keys)
        with editing(self.drafts, path, (*self._top_of(path), ENVIRONMENTS)) as table:
            uses_headings = any(isinstance(other, tomlkit.items.Table) for other in table.values())
            table[name] = keys if uses_headings else row

    def _target_keys(self, target: Target, name: str, *, is_given: bool) -> Keys:
        """Name the GPUs where that says it all. Other machines are written to a profile."""
        if is_given and self.profiles:
            return {"machine": list(self.profiles)}
        first = target.machines[0]
        keys: Keys = {"gpu": [self._name_of(gpu) for machine in target.machines for gpu in machine.gpus] or ["none"]}
        keys |= {"driver": first.driver.text} if first.driver else {}
        keys |= {"glibc": str(first.glibc)} if "glibc" not in target.assumed else {}
        keys |= {"platform": first.platform} if first.platform != "linux-64" else {}
        are_alike = all((machine.driver, machine.glibc) == (first.driver, first.glibc) for machine in target.machines)
        if are_alike and not first.nodes and not (first.driver and first.driver.wsl):
            return keys | {"gpu": list(dict.fromkeys(keys["gpu"]))}
        profile = self.folder / f"{name or 'target'}-machines.toml"
        if profile.exists():
            raise InputError("manifest-exists", f"{shown(profile)} is in the way.", "Move it, or pass it as --machine.")
        self.drafts.write(profile, dump_profile(target.machines))
        return {"machine": [profile.name]}

    def _name_of(self, gpu: Gpu) -> str:
        known = self.context.table.find_gpu(gpu.name)
        return known.name if known and known.capability == gpu.capability else str(gpu.capability)

    def _request_keys(self, request: Request, *, is_complete: bool) -> Keys:
        """A request that `is_complete`, as a lock's is, must not gain the project's usual file."""
        recorded = recordable(request)
        values = {key: getattr(recorded, field) for key, field in REQUEST_KEYS.items()}
        keys = {key: list(value) if isinstance(value, tuple) else value for key, value in values.items() if value}
        if is_complete and not request.files and default_files(self.folder):
            keys["requirement"] = []
        return keys


def _top(path: Path) -> tuple[str, ...]:
    return () if path.name == MANIFEST else ("tool", "dsenv")


def _take_common(tables: dict[str, Keys]) -> Keys:
    """Move what all environments share, apart from their machines, out of their tables, and return it."""
    first = next(iter(tables.values()))
    common = {key: value for key, value in first.items() if all(keys.get(key) == value for keys in tables.values())}
    common = {key: value for key, value in common.items() if key not in TARGET_KEYS}
    for keys in tables.values():
        for key in common:
            del keys[key]
    return common
