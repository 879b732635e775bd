"""The bill of materials, judged by CycloneDX's own library."""

import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL

import dsenv
from tests.support.commands import ROOT, SAMPLES, cli


def validated(text):
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    references = [component["bom-ref"] for component in bom["components"]]
    assert len(set(references)) == len(references)
    assert {name for entry in bom["dependencies"] for name in entry["dependsOn"]} <= set(references)
    assert all(PackageURL.from_string(one["purl"]).name == one["name"] for one in bom["components"])
    return bom


@pytest.mark.parametrize("path", [ROOT / "envs/h100-580.lock", SAMPLES / "format-1.lock"], ids=lambda path: path.name)
def test_it_has_every_file_and_needs_no_network(path):
    text, lock = cli("export", path, "--format", "cyclonedx").stdout, dsenv.read_lock(path)
    hashes = {component["hashes"][0]["content"] for component in validated(text)["components"] if "hashes" in component}
    assert hashes == {file.sha256 for file in (*lock.conda, *lock.pypi_files, *lock.direct) if file.sha256}
    assert text == dsenv.export(path, "cyclonedx")


def test_it_tells_private_packages_and_build_tools_apart_and_has_the_graph(solve, mirror):
    site = dsenv.Site(indexes={"corp": f"{mirror.url}/private/simple"})
    direct = f"tool @ {mirror.url}/pypi/files/tool-1.0-py3-none-any.whl"
    bom = validated(dsenv.export(solve("in-house", direct, indexes=["corp"], site=site), "cyclonedx"))
    by_name = {component["name"]: component for component in bom["components"]}
    kinds = {name: PackageURL.from_string(by_name[name]["purl"]).type for name in ("plain", "in-house", "tool", "gxx")}
    assert kinds == {"plain": "pypi", "in-house": "generic", "tool": "generic", "gxx": "conda"}
    assert (by_name["tinybuild"]["scope"], by_name["plain"]["scope"]) == ("excluded", "required")
    assert {"ref": by_name["in-house"]["purl"], "dependsOn": [by_name["plain"]["purl"]]} in bom["dependencies"]
