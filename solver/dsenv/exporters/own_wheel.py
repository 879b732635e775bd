"""The running dsenv as a wheel, for a container image. No index need have this release."""

from __future__ import annotations

import hashlib
import io
import zipfile
from importlib import metadata

from dsenv.metadata.record import as_in_record
from dsenv.util.files import PACKAGE, data_file

_WHEEL = "Wheel-Version: 1.0\nGenerator: dsenv\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def wheel_name() -> str:
    return f"dsenv-{metadata.version('dsenv')}-py3-none-any.whl"


def own_files() -> dict[str, bytes]:
    """Return dsenv's code, data and metadata, by their paths in site-packages."""
    code = [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    files = {f"dsenv/{path.relative_to(PACKAGE)}": path.read_bytes() for path in code}
    files |= {f"dsenv/data/{path.name}": path.read_bytes() for path in data_file("compat.toml").parent.glob("*.toml")}
    for name in ("METADATA", "entry_points.txt"):
        files[f"{_dist_info()}/{name}"] = (metadata.distribution("dsenv").read_text(name) or "").encode()
    return dict(sorted(files.items()))


def wheel_bytes() -> bytes:
    """The same dsenv gives the same bytes, so that a new export costs an image none of its layers."""
    files = own_files() | {f"{_dist_info()}/WHEEL": _WHEEL.encode()}
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{_dist_info()}/RECORD"] = f"{record}{_dist_info()}/RECORD,,\n".encode()
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as wheel:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16
            wheel.writestr(member, content, zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def _dist_info() -> str:
    return f"dsenv-{metadata.version('dsenv')}.dist-info"


def _digest(content: bytes) -> str:
    return as_in_record(hashlib.sha256(content).hexdigest())
