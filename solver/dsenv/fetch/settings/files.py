"""Where conda, mamba, pip and uv look for their settings. In each list, a later file outranks an earlier one.

The tools are not asked. A machine need not have conda or pip, and uv refuses a file that is meant for another uv.
"""

from __future__ import annotations

import glob
import os
import shutil
import stat
import sys
from pathlib import Path


def _existing(*paths: str | Path | None) -> list[Path]:
    expanded = [Path(os.path.expanduser(path)) for path in paths if path]
    return [path for path in expanded if os.path.isfile(path) and os.access(path, os.R_OK)]


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or "~/.config"


def _config_dirs() -> list[str]:
    return list(filter(None, (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")))


def conda_files() -> list[Path]:
    program = os.environ.get("CONDA_EXE") or shutil.which("conda")
    roots = (
        os.environ.get("CONDA_ROOT") or (program and Path(program).resolve().parent.parent),
        os.environ.get("MAMBA_ROOT_PREFIX"),
    )
    of_user = (f"{_config_home()}/conda", f"{_config_home()}/mamba", "~/.config/conda", "~/.conda", "~/.mamba")
    files = [file for folder in ("/etc/conda", "/var/lib/conda", *roots, *of_user) for file in _condarcs_in(folder)]
    files += [*_existing("~/.condarc", "~/.mambarc"), *_condarcs_in(os.environ.get("CONDA_PREFIX"))]
    for named in filter(None, map(os.environ.get, ("CONDARC", "MAMBARC"))):
        files += _existing(named) or _yaml_files_in(named)
    return files


def _condarcs_in(folder: str | Path | None) -> list[Path]:
    if not folder:
        return []
    files = []
    for name in ("condarc", "mambarc"):
        files += [*_existing(f"{folder}/.{name}", f"{folder}/{name}"), *_yaml_files_in(f"{folder}/{name}.d")]
    return files


def _yaml_files_in(folder: str) -> list[Path]:
    return _existing(*sorted(glob.glob(f"{glob.escape(os.path.expanduser(folder))}/*.y*ml")))


def pip_files() -> list[Path]:
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    of_system = [f"{folder}/pip/pip.conf" for folder in _config_dirs()] + ["/etc/pip.conf"]
    of_user = [] if _existing(named) else ["~/.pip/pip.conf", f"{_config_home()}/pip/pip.conf"]
    prefixes = filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"), os.environ.get("VIRTUAL_ENV")))
    return _existing(*of_system, *of_user, *(f"{prefix}/pip.conf" for prefix in prefixes), named)


def uv_files(*, in_project: bool) -> list[Path]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        return _existing(named)
    if _uv_reads_none():
        return []
    of_system = _existing(*(f"{folder}/uv/uv.toml" for folder in _config_dirs()), "/etc/uv/uv.toml")[:1]
    nearest = nearest_uv_file() if in_project else None
    of_project = [nearest] if nearest and nearest.name == "uv.toml" else []
    return [*of_system, *_existing(f"{_config_home()}/uv/uv.toml"), *of_project]


def nearest_uv_file() -> Path | None:
    """Return the nearest uv.toml, or pyproject.toml with a table for uv, from the current folder upwards."""
    if _uv_reads_none() or os.environ.get("UV_CONFIG_FILE"):
        return None
    for folder in (Path.cwd(), *Path.cwd().parents):
        for path in _existing(folder / "uv.toml", folder / "pyproject.toml"):
            # In a folder such as /tmp, another user could have put it there.
            is_planted = folder.stat().st_mode & stat.S_IWOTH and path.stat().st_uid not in (os.getuid(), 0)
            if not is_planted and (path.name == "uv.toml" or b"[tool.uv" in path.read_bytes()):
                return path
    return None


def _uv_reads_none() -> bool:
    return os.environ.get("UV_NO_CONFIG", "") not in ("", "0", "false")
