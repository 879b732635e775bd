"""Get files from Debian without installing them, through the mirror that this machine's apt uses."""

from __future__ import annotations

import subprocess
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

SUITE = "bookworm"  # the last with CUDA 11


def mirror() -> str:
    """Return the address of the Debian archive in apt's sources."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    addresses = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    for address in addresses:
        if address.rstrip("/").endswith("/debian"):
            return address
    raise SystemExit("apt's sources have no Debian archive. This needs a Debian machine.")


def download(packages: Sequence[str], folder: Path) -> list[Path]:
    """Download packages of any component into `folder`. apt checks their signatures, and keeps its own state."""
    for name in ("lists/partial", "cache/archives/partial"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (folder / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror()} {SUITE} main contrib non-free\n")
    settings = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State::Lists": folder / "lists",
        "Dir::Cache": folder / "cache",
        "Acquire::Languages": "none",
        "APT::Sandbox::User": "root",  # its own user may not reach `folder`
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=folder, check=True)
    return [next(folder.glob(f"{package}_*.deb")) for package in packages]


def unpack(package: Path, root: Path, is_enough: Callable[[str], bool] = lambda name: False) -> None:
    """Unpack a package under `root`, up to the first file for which `is_enough` holds."""
    with subprocess.Popen(
        ["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as dpkg:
        with tarfile.open(fileobj=dpkg.stdout, mode="r|") as archive:
            for member in archive:
                if is_enough(member.name):
                    break
                archive.extract(member, root, filter="tar")
        dpkg.kill()
