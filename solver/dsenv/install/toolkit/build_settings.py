"""Give an environment its build settings: the runtime code, what that needs from the lock, and activation scripts."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from dsenv.install.environment import Environment
from dsenv.install.toolkit.cuda_links import link_all
from dsenv.lock.format.write import dump_lock
from dsenv.lock.model import Lock, editable_paths
from dsenv.metadata.source_package import installed_facts
from dsenv.model.machine import PLATFORMS
from dsenv.runtime.settings import TOOLCHAIN_PACKAGES
from dsenv.util.files import PACKAGE, file_digest, text_digest

RUNTIME = {
    f"_dsenv_{name}.py": PACKAGE / f"runtime/{name}.py" for name in ("settings", "hook", "build_lock", "op_reuse")
}
_ACTIVATE = """\
# Source this file from sh, bash or zsh. `deactivate` takes it back.
if [ -n "${{_DSENV_UNDO:-}}" ]; then eval "$_DSENV_UNDO"; fi
# An interactive shell follows each change of the environment. A script stays with what it has activated.
case $- in
    *i*) _dsenv_root={home}; _dsenv_code="$({command})" || return 1 ;;
    *) _dsenv_root={root}; _dsenv_code="$({command} $$)" || return 1 ;;
esac
eval "$_dsenv_code"
_dsenv_conda_prefix="${{_dsenv_conda_prefix-${{CONDA_PREFIX:-}}}}"
export CONDA_PREFIX="$_dsenv_root"
if [ -n "${{PS1:-}}" ] && [ -z "${{VIRTUAL_ENV_DISABLE_PROMPT:-}}" ]; then
    _dsenv_prompt="${{_dsenv_prompt-$PS1}}"
    PS1={label}"$_dsenv_prompt"
fi
unset _dsenv_code _dsenv_root
for _dsenv_script in {root}/etc/conda/activate.d/*.sh; do
    case "$_dsenv_script" in */zz-dsenv.sh) ;; *) . "$_dsenv_script" ;; esac
done
unset _dsenv_script
deactivate() {{
    for _dsenv_script in {root}/etc/conda/deactivate.d/*.sh; do . "$_dsenv_script"; done
    if [ -n "$_dsenv_conda_prefix" ]; then CONDA_PREFIX="$_dsenv_conda_prefix"; else unset CONDA_PREFIX; fi
    if [ -n "${{_dsenv_prompt:-}}" ]; then PS1="$_dsenv_prompt"; fi
    unset _dsenv_script _dsenv_conda_prefix _dsenv_prompt
    unset -f deactivate
    hash -r 2>/dev/null || true
}}
hash -r 2>/dev/null || true
"""
_CONDA_ACTIVATE = 'eval "$({command} --conda)"\n'
_CONDA_DEACTIVATE = 'eval "${_DSENV_UNDO:-}"\nunset _DSENV_UNDO\n'


def toolchain_digest(lock: Lock) -> str:
    """Hash the locked files that can affect a compiled op: compilers, Python, and the headers of torch and CUDA."""
    wheels = [
        package
        for package in lock.python_packages
        if package.name == "torch" or package.name.startswith(("nvidia-", "cuda-"))
    ]
    of_conda = [file for file in lock.conda if re.fullmatch(TOOLCHAIN_PACKAGES, file.name)]
    return text_digest(" ".join(sorted(file.sha256 for file in (*of_conda, *wheels))))


def editables_digest(lock: Lock, base: Path) -> str:
    """Hash what installing a folder in place writes down: its path, and what its files say beyond its requirements."""
    folders = [(base / path).resolve() for path in editable_paths(lock)]
    return text_digest(repr([(str(folder), installed_facts(folder)) for folder in folders])) if folders else ""


def settings_for(environment: Environment, lock: Lock, cuda_home: str, base: Path) -> dict[str, str]:
    """Return what the environment's settings file must say.

    If it says anything else, the environment is out of date.
    """
    return {
        "identity": text_digest(dump_lock(lock) + cuda_home),
        "prefix": str(environment.prefix),
        "runtime": text_digest(" ".join(map(file_digest, RUNTIME.values()))),
        "triplet": f"{PLATFORMS[lock.target.platform]}-conda-linux-gnu",
        "arch_list": ";".join(lock.stack.arch_list),
        "cuda_home": cuda_home,
        "toolchain": toolchain_digest(lock),
        "project": editables_digest(lock, base),
        "text_files": "own",  # without this, they are hard links into the cache
    }


def read_settings(environment: Environment) -> dict[str, str]:
    if not environment.settings.exists():
        return {}
    pairs = [line.partition("=") for line in environment.settings.read_text("utf-8", "replace").splitlines()]
    return {key: value for key, equals, value in pairs if equals}


def made_as(environment: Environment) -> Path:
    """Return the path that the environment had when it was made. Its scripts and libraries hold that one."""
    return Environment(Path(read_settings(environment).get("prefix", environment.prefix))).home


def write(environment: Environment, lock: Lock, settings: dict[str, str]) -> None:
    prefix = environment.prefix
    site_packages = environment.site_packages(lock.stack.python)
    command = shlex.join([str(environment.python), "-I", "-S", str(site_packages / "_dsenv_settings.py")])
    home = environment.home
    label = re.sub(r"[^\w.+@-]|-[0-9a-f]{8}$", "", home.parent.name if home.name.startswith(".") else home.name)
    words = {"root": str(prefix), "home": str(home), "label": f"({label}) "}
    files = {
        # .pth files run in the order of their names. The hook comes first, as it may restart Python.
        site_packages / "0-dsenv.pth": "import _dsenv_hook; _dsenv_hook.apply()\n",
        environment.activate: _ACTIVATE.format(
            command=command, **{key: shlex.quote(word) for key, word in words.items()}
        ),
        prefix / "etc/conda/activate.d/zz-dsenv.sh": _CONDA_ACTIVATE.format(command=command),
        prefix / "etc/conda/deactivate.d/zz-dsenv.sh": _CONDA_DEACTIVATE,
    }
    files |= {site_packages / name: original.read_text(encoding="utf-8") for name, original in RUNTIME.items()}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a hard link into another generation
        path.write_text(text, encoding="utf-8")
    environment.own.mkdir(exist_ok=True)
    environment.settings.write_text("".join(f"{key}={value}\n" for key, value in settings.items()), encoding="utf-8")
    environment.extensions.mkdir(exist_ok=True)
    libraries = [prefix / "lib/libstdc++.so.6", prefix / "lib/libgcc_s.so.1"]
    link_all(environment, environment.own / "runtime", [(path.name, path) for path in libraries if path.exists()])
