"""Write a lock in other tools' formats. A new format is one function, and one line in `FORMATS`."""

from __future__ import annotations

# Each format's module in this folder, and the function in it. A module is imported only when it is asked for.
FORMATS = {
    "conda-lock": ("conda", "conda_lock"),
    "explicit": ("conda", "explicit"),
    "environment": ("conda", "environment"),
    "pylock": ("pip", "pylock"),
    "requirements": ("pip", "requirements"),
    "cyclonedx": ("sbom", "cyclonedx"),
    "dockerfile": ("containers", "dockerfile"),
    "apptainer": ("containers", "apptainer"),
}
