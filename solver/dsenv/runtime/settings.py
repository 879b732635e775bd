"""The build settings of a dsenv environment, on the node that this runs on.

A copy lives in the environment as `_dsenv_settings`. `bin/activate` runs it, and evaluates what `print_shell` prints.
Everything is worked out from where this file is and from the node, so the settings also reach processes that a
scheduler starts. It imports little: every start of Python pays.
"""

from __future__ import annotations

import os
import sys

GENERATIONS = ".generations"
SITE_PACKAGES = os.path.dirname(os.path.abspath(__file__))
PREFIX = os.path.realpath(os.path.join(SITE_PACKAGES, "..", "..", ".."))  # this generation
HOME = PREFIX.rpartition(f"/{GENERATIONS}/")[0] or PREFIX  # the folder that users name. It shows the current one.
OWN = os.path.join(PREFIX, "dsenv")

# The conda packages that compile an op, or whose headers it includes. No other can change its object files.
TOOLCHAIN_PACKAGES = (
    r"(python|gxx|gcc|conda-gcc-specs|binutils|sysroot|kernel-headers|libgcc|libstdcxx|libxcrypt|libaio|cutlass|oneccl"
    r"|cuda|libcu(blas|rand|solver|sparse|file|fft|dnn))(_impl)?(-dev(el)?)?(_linux-\w+)?|cuda-.*"
)

# Each of these would slip another compiler, toolkit or Python into a build.
_CLEARED = (
    "COMPILER_PATH CUDA_INC_PATH CUDNN_HOME CUDNN_PATH GCC_EXEC_PREFIX NVCC_APPEND_FLAGS NVCC_PREPEND_FLAGS "
    "PYTHONHOME PYTORCH_NVCC"
)
# A host folder that holds one of these belongs to another toolchain. Others (MPI, for one) stay on the path.
_FOREIGN_HEADERS = ("cuda_runtime.h", "Python.h", "stdio.h", "iostream")
_FOREIGN_LIBRARIES = ("libcudart.so", "libstdc++.so", "libc.so")
# DeepSpeed's launcher passes few variables on, and those named PYTHON* are among them.
FORWARDED_KEEP = "PYTHON_DSENV_KEEP"
_SHARED_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "fuse.")
_NODE_FOLDER = "/dsenv-node-"


def read_start(path: str, size: int = 8192) -> str:
    try:
        with open(path, "rb") as stream:
            return stream.read(size).decode("utf-8", "replace")
    except OSError:
        return ""


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def folders_in(name: str) -> list[str]:
    return [entry for entry in os.environ.get(name, "").split(":") if entry]


def _in_this_generation(path: str) -> str:
    """Return a path in HOME, or in another generation, as the same path in this one."""
    if not path.startswith(f"{HOME}/"):
        return path
    names = path[len(HOME) + 1 :].split("/")
    return "/".join([PREFIX, *(names[2:] if names[0] == GENERATIONS else names)])


def _search_path(ours: list[str], name: str, foreign: tuple[str, ...] = ()) -> str:
    """Return `ours`, followed by the entries of the variable `name` that hold none of the files in `foreign`."""
    folders = list(ours)
    for entry in map(_in_this_generation, folders_in(name)):
        if not any(os.path.exists(f"{entry}/{file}") for file in foreign):
            folders.append(entry)
    return ":".join(dict.fromkeys(folders))


def cpu_key(cpuinfo: str | None = None) -> str:
    """Return a short hash of the features of this CPU, or of the one that `cpuinfo` describes."""
    import zlib

    if cpuinfo is None:
        cpuinfo = read_start(f"{os.environ.get('DSENV_SYSTEM_ROOT', '')}/proc/cpuinfo")
    first_core = cpuinfo.split("\n\n")[0]
    lines = [line for line in first_core.splitlines() if line.startswith(("flags", "Features", "CPU part"))]
    return "{:08x}".format(zlib.crc32("".join(lines).encode()))


def node_key() -> str:
    """Return a name for this kind of node. Ops are compiled with -march=native and for the node's GPUs."""
    driver = f"{os.environ.get('DSENV_SYSTEM_ROOT', '')}/sys/bus/pci/drivers/nvidia"
    gpus = {read_start(f"{driver}/{slot}/device").strip()[2:] for slot in _list(driver) if ":" in slot}
    return f"cpu-{cpu_key()}-gpu-{'-'.join(sorted(gpus)) or 'none'}"


def _include_key() -> str:
    """Return a suffix for the host's include paths. A job after `module load` must not rebuild another job's ops."""
    import zlib

    of_host = []
    for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        entries = _search_path([], name, _FOREIGN_HEADERS).split(":")
        of_host += [entry for entry in entries if entry and not entry.startswith(f"{PREFIX}/")]
    if not of_host:
        return ""
    return f"-include-{zlib.crc32(os.fsencode(':'.join(of_host))):08x}"


def _can_build_in(folder: str) -> bool:
    """Another user's builds may lie in a folder that we can write to, so each op's folder is looked at too."""
    if not os.path.isdir(folder):
        return os.access(os.path.dirname(folder), os.W_OK)
    return all(os.access(f"{folder}/{name}", os.W_OK) for name in (".", *_list(folder)))


def _extensions_folder(identity: str) -> str:
    """Return where torch builds ops: in the user's folder for that, in the environment, or in a cache."""
    import zlib

    key = node_key() + _include_key()
    name = f"{identity[:16]}-{zlib.crc32(os.fsencode(PREFIX)):08x}/{key}"
    chosen, is_within, _ = os.environ.get("TORCH_EXTENSIONS_DIR", "").partition("/dsenv-ops/")
    if chosen and (is_within or not _is_ours(chosen)) and _can_make(chosen):
        return f"{os.path.abspath(chosen)}/dsenv-ops/{name}"
    if _can_build_in(f"{OWN}/extensions/{key}"):
        return f"{OWN}/extensions/{key}"
    return f"{cache_folder() if _can_make(cache_folder()) else _node_folder() or cache_folder()}/extensions/{name}"


def _can_make(folder: str) -> bool:
    folder = os.path.abspath(folder)
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def _is_ours(value: str) -> bool:
    """Return whether a dsenv environment has set it, here or on the node that it comes from."""
    return f"{HOME}/" in f"{value}/" or _NODE_FOLDER in value or ("/cpu-" in value and "-gpu-" in value)


def is_shared(folder: str) -> bool:
    path = f"{os.path.realpath(folder)}/"
    mounts = [
        line.split()
        for line in read_start(f"{os.environ.get('DSENV_SYSTEM_ROOT', '')}/proc/self/mounts", -1).splitlines()
    ]
    kinds = {mount[1].rstrip("/") + "/": mount[2] for mount in mounts}
    nearest = max((point for point in kinds if path.startswith(point)), key=len, default="")
    return kinds.get(nearest, "").startswith(_SHARED_FILESYSTEMS)


def _node_folder() -> str:
    """Return a folder on this node's own disk that no other user can write to, and from which code can run, or ""."""
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp")):
        folder = f"{parent}{_NODE_FOLDER}{os.getuid()}"
        try:
            if os.statvfs(parent).f_flag & os.ST_NOEXEC or is_shared(parent):
                continue
            os.makedirs(folder, 0o700, exist_ok=True)
            found = os.lstat(folder)
        except OSError:
            continue
        if found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    return ""


def _triton_cache() -> str:
    """triton's cache holds DeepSpeed's too. In a home that nodes share, its locks hang and its files go stale."""
    chosen, usual = os.environ.get("TRITON_CACHE_DIR", ""), os.path.expanduser("~/.triton")
    if chosen and _NODE_FOLDER not in chosen:
        return chosen
    if os.environ.get("TRITON_HOME") or (usual[0] == "/" and _can_make(usual) and not is_shared(usual)):
        return ""
    folder = _node_folder()
    return folder and f"{folder}/triton"


def deepspeed_env_files() -> list[str]:
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    return [os.path.join(folder, name) for folder in (os.path.expanduser("~"), ".")]


def _names_in(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _forward_kept_names() -> None:
    """Tell the ranks that this process may start which of their variables are the user's own choice."""
    lines = [line for file in deepspeed_env_files() for line in read_start(file, -1).splitlines()]
    of_files = [word for line in lines for word in line.partition("=")[0].split()[-1:] if word.isidentifier()]
    names = dict.fromkeys((*_names_in(FORWARDED_KEEP), *_names_in("DSENV_KEEP"), *of_files))
    if names:
        os.environ[FORWARDED_KEEP] = ",".join(names)


def cache_folder() -> str:
    """Return dsenv's cache. A user who has no home gets a folder that cannot be written to, and none named ~."""
    usual = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/dsenv"
    folder = os.path.expanduser(os.environ.get("DSENV_CACHE_DIR") or usual)
    return f"{os.devnull}/no-home" if folder.startswith("~") else os.path.abspath(folder)


def _library_path() -> str:
    """Return LD_LIBRARY_PATH with our folders first, as it outranks the search path inside NVIDIA's libraries.

    The host's entries stay, as the driver is often among them. Without any, the variable is not needed.
    """
    if not folders_in("LD_LIBRARY_PATH"):
        return ""
    site = os.path.realpath(SITE_PACKAGES)
    wheels = [f"{site}/nvidia/{name}/lib" for name in _list(f"{site}/nvidia")]
    ours = [f"{OWN}/runtime", f"{site}/torch/lib", *wheels]
    return _search_path([folder for folder in ours if os.path.isdir(folder)], "LD_LIBRARY_PATH")


def fixed_settings() -> dict[str, str]:
    """Return what `dsenv create` wrote down from the lock."""
    return dict(line.split("=", 1) for line in read_start(f"{OWN}/settings").splitlines())


def variables() -> dict[str, str]:
    """Return the variables to set. An empty value means unset. Those named in DSENV_KEEP are left alone."""
    fixed = fixed_settings()
    if not fixed:
        return {}
    gcc = f"{PREFIX}/bin/{fixed['triplet']}-gcc"
    gxx = f"{PREFIX}/bin/{fixed['triplet']}-g++"
    cuda = fixed["cuda_home"] or PREFIX
    if fixed["cuda_home"] and os.path.isdir(f"{OWN}/cuda"):  # that toolkit shares its folders with other software
        cuda = f"{OWN}/cuda"
    path = _search_path([f"{PREFIX}/bin", f"{cuda}/bin"], "PATH")
    if not folders_in("PATH"):
        path += f":{os.defpath}"
    values = dict.fromkeys(_CLEARED.split(), "")
    values.update(
        DSENV_PREFIX=HOME,
        PATH=path,
        CC=gcc,
        CXX=gxx,
        CUDA_HOME=cuda,
        CUDA_PATH=cuda,
        CUDACXX=f"{cuda}/bin/nvcc",
        CUDAHOSTCXX=gxx,
        NVCC_CCBIN=gxx,
        TORCH_CUDA_ARCH_LIST=fixed["arch_list"],
        TORCH_EXTENSIONS_DIR=_extensions_folder(fixed["identity"]),
        CPATH=_search_path([f"{OWN}/include", f"{OWN}/include/cccl", f"{PREFIX}/include"], "CPATH", _FOREIGN_HEADERS),
        C_INCLUDE_PATH=_search_path([], "C_INCLUDE_PATH", _FOREIGN_HEADERS),
        CPLUS_INCLUDE_PATH=_search_path([], "CPLUS_INCLUDE_PATH", _FOREIGN_HEADERS),
        LIBRARY_PATH=_search_path([f"{OWN}/lib", f"{PREFIX}/lib"], "LIBRARY_PATH", _FOREIGN_LIBRARIES),
        LD_LIBRARY_PATH=_library_path(),
        PYTHONNOUSERSITE="1",
        TRITON_CACHE_DIR=_triton_cache(),
    )
    for program in _list(f"{OWN}/triton"):
        values[f"TRITON_{program.upper().replace('-', '_')}_PATH"] = f"{cuda}/bin/ptxas"
    for name in filter(os.environ.get, _names_in(FORWARDED_KEEP)):
        if name in ("PATH", "CPATH", "LIBRARY_PATH"):  # builds need our folders too, behind the user's
            values[name] = ":".join(
                dict.fromkeys((*map(_in_this_generation, folders_in(name)), *values[name].split(":")))
            )
        elif not _is_ours(os.environ[name]):
            values.pop(name, None)
    kept = _names_in("DSENV_KEEP")
    return {name: value for name, value in values.items() if name not in kept}


def set_variables(values: dict[str, str]) -> None:
    _forward_kept_names()
    for name, value in values.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def host_key() -> str:
    """Return a name for the processes that this one can see: those of this node, or of this container."""
    return f"{os.uname().nodename.replace('/', '-')}.{os.stat('/proc/self/ns/pid').st_ino}"


def start_time(process: int) -> str:
    """Return when a process started, which tells it from a later one with its number. It is "" if there is none."""
    return "".join(read_start(f"/proc/{process}/stat").rpartition(")")[2].split()[19:20])


def note_job(process: int) -> None:
    """Leave word that a process runs from this generation. A file lock may not be seen from another node."""
    # Others may write to that folder, and could have put a link or a pipe there under this name.
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        note = os.open(f"{OWN}/jobs/{host_key()}.{os.getuid()}", flags, 0o644)
        try:
            if os.fstat(note).st_nlink == 1:
                os.write(note, f"{process} {start_time(process)}\n".encode())
        finally:
            os.close(note)
    except OSError:  # the environment may be read-only
        pass


def print_shell() -> None:
    """Print shell code that applies the settings, and leaves in _DSENV_UNDO the code that takes them back.

    A script's shell gives its process id, and stays with this generation. Any other shell follows the current one.
    """
    import shlex

    def assign(name: str, value: str | None) -> str:
        return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"

    values = variables()
    if sys.argv[-1].isdigit():
        note_job(int(sys.argv[-1]))
    else:
        values = {name: value.replace(PREFIX, HOME) for name, value in values.items()}
    # conda takes its own entry out of PATH when it deactivates.
    undone = [name for name in values if name != "PATH" or "--conda" not in sys.argv]
    print(assign("_DSENV_UNDO", "; ".join(assign(name, os.environ.get(name)) for name in undone)))
    for name, value in values.items():
        print(assign(name, value or None))


if __name__ == "__main__":
    print_shell()
