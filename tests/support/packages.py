"""Make tiny but valid conda packages, wheels and sdists, and the pages that list them."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile
from urllib.parse import quote

from packaging.utils import canonicalize_name

PLACEHOLDER = "/opt/placeholder"  # in a conda package's file, it stands for the prefix
# A whole PEP 517 backend: the wheel holds the sdist's package folder, and says which tools could be seen.
BACKEND = """
import importlib.util, os, pathlib, zipfile

def _write(folder, files):
    info = pathlib.Path("PKG-INFO").read_text()
    name, version = (line.split(": ")[1] for line in info.splitlines()[1:3])
    stem = f"{name.replace('-', '_')}-{version}"
    files[f"{stem}.dist-info/METADATA"] = info
    files[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{stem}.dist-info/RECORD"] = ""
    with zipfile.ZipFile(f"{folder}/{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return f"{stem}-py3-none-any.whl"

def build_wheel(folder, *_, **__):
    if os.path.exists("setup.py"):
        exec(pathlib.Path("setup.py").read_text(), {})
    files = {str(path): path.read_text() for path in pathlib.Path().glob("*/__init__.py")}
    seen = dict(torch=bool(importlib.util.find_spec("torch")), cxx=os.environ.get("CXX"))
    return _write(folder, {path: f"{text}\\nBUILT_WITH = {seen!r}\\n" for path, text in files.items()})

def build_editable(folder, *_, **__):
    return _write(folder, {f"{pathlib.Path.cwd().name}.pth": os.getcwd()})
"""


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def _tar(path, mode, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(_bytes(content)), 0o755, 1_700_000_000
            archive.addfile(member, io.BytesIO(_bytes(content)))
    return path


class Channel:
    def __init__(self, root):
        self.root = root
        self.records = {"linux-64": {}, "linux-aarch64": {}, "noarch": {}}

    def add(self, name, version, files=None, depends=(), build="0", subdir="linux-64"):
        files = files or {f"share/{name}": version}
        index = {
            "name": name,
            "version": version,
            "build": build,
            "build_number": 0,
            "depends": list(depends),
            "subdir": subdir,
        }
        paths = [
            {
                "_path": path,
                "path_type": "hardlink",
                "sha256": hashlib.sha256(_bytes(text)).hexdigest(),
                "size_in_bytes": len(_bytes(text)),
            }
            | ({"prefix_placeholder": PLACEHOLDER, "file_mode": "text"} if PLACEHOLDER.encode() in _bytes(text) else {})
            for path, text in files.items()
        ]
        info = {
            "info/index.json": json.dumps(index),
            "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
            "info/files": "\n".join(files),
        }
        path = _tar(self.root / subdir / f"{name}-{version}-{build}.tar.bz2", "w:bz2", info | files)
        hashes = {
            "sha256": sha256(path),
            "md5": hashlib.md5(path.read_bytes()).hexdigest(),
            "size": path.stat().st_size,
        }
        self.records[subdir][path.name] = index | hashes

    def publish(self):
        for subdir, records in self.records.items():
            (self.root / subdir).mkdir(parents=True, exist_ok=True)
            repodata = {"info": {"subdir": subdir}, "packages": records, "packages.conda": {}}
            (self.root / subdir / "repodata.json").write_text(json.dumps(repodata))


def metadata(name, version, requires=()):
    extras = {need.split("extra == ")[1].strip("'\"") for need in requires if "extra == " in need}
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join(
        [
            *lines,
            *(f"Provides-Extra: {extra}" for extra in extras),
            *(f"Requires-Dist: {need}" for need in requires),
            "",
        ]
    )


def source_tree(name, version, requires=(), files=None):
    return {
        "PKG-INFO": metadata(name, version, requires),
        "pyproject.toml": '[build-system]\nrequires = ["tinybuild"]\nbuild-backend = "tinybuild"\n',
        f"{name.replace('-', '_')}/__init__.py": f"__version__ = {version!r}",
    } | (files or {})


class Index:
    """Pages go under `pages`; files go under `files`, which is served at `files_url`."""

    def __init__(self, pages, files, files_url, hashes=True):
        self.pages, self.files, self.files_url, self.hashes = pages, files, files_url, hashes

    def wheel(self, name, version, requires=(), files=None, tag="py3-none-any", day="2020-01-01"):
        stem = f"{name.replace('-', '_')}-{version}"
        content = (
            {f"{name.replace('-', '_')}/__init__.py": f"__version__ = {version!r}\n"} if files is None else dict(files)
        )
        content[f"{stem}.dist-info/METADATA"] = metadata(name, version, requires)
        content[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
        digests = {
            path: base64.urlsafe_b64encode(hashlib.sha256(_bytes(text)).digest()) for path, text in content.items()
        }
        record = "".join(f"{path},sha256={digest.decode().rstrip('=')},\n" for path, digest in digests.items())
        content[f"{stem}.dist-info/RECORD"] = record + f"{stem}.dist-info/RECORD,,\n"
        self.files.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(self.files / f"{stem}-{tag}.whl", "w") as archive:
            for path, text in content.items():
                member = zipfile.ZipInfo(path)
                member.external_attr = (0o100755 if "/bin/" in path else 0o100644) << 16
                archive.writestr(member, text)
        return self._list(name, self.files / f"{stem}-{tag}.whl", day)

    def sdist(self, name, version, requires=(), files=None, day="2020-01-01", compression="gz"):
        stem = f"{name.replace('-', '_')}-{version}"
        tree = {f"{stem}/{path}": text for path, text in source_tree(name, version, requires, files).items()}
        return self._list(name, _tar(self.files / f"{stem}.tar.{compression}", f"w:{compression}", tree), day)

    def _list(self, name, path, day):
        page = self.pages / canonicalize_name(name) / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        href = f"{self.files_url}/{quote(path.name)}" + (f"#sha256={sha256(path)}" if self.hashes else "")
        with page.open("a") as stream:
            stream.write(f'<a href="{href}" data-upload-time="{day}T12:00:00Z">{path.name}</a><br>\n')
        return path
