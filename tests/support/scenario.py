"""A scenario of the resolver: a few packages beside the tiny registries', a few rules, and cases to solve there."""

from pathlib import Path

import tomli

from tests.support.packages import Index

FOLDER = Path(__file__).parents[1] / "resolve/scenarios"


def cases():
    """Yield each scenario with each of its cases."""
    for path in sorted(FOLDER.glob("*.toml")):
        scenario = tomli.loads(path.read_text())
        for name, case in scenario["case"].items():
            yield f"{path.stem}: {name}", scenario, case


def publish(root, shared, packages, on_torch_index=()):
    """Lay out registries at `root` with all of `shared`, and `packages`: "NAME VERSION [TAG]" = requirements and imports."""
    index = Index(root / "pypi/simple", root / "own-files", "/own-files")
    for key, lines in packages.items():
        name, version, *tag = key.split()
        code = {f"{name.replace('-', '_')}/__init__.py": "\n".join(line for line in lines if " import " in f" {line}")}
        requires = [line for line in lines if " import " not in f" {line}"]
        index.wheel(name, version, requires, code, tag=tag[0] if tag else "py3-none-any")
    for key in on_torch_index:
        name, version = key.split()
        pages = root / "whl" / version.partition("+")[2]
        Index(pages, root / "own-files", "/own-files").wheel(name, version, on_torch_index[key])
    index.pages.mkdir(parents=True, exist_ok=True)
    for path in (shared / "conda", shared / "whl", shared / "pypi/files", *(shared / "pypi/simple").iterdir()):
        link = root / path.relative_to(shared)
        if not link.exists():
            link.symlink_to(path)
    return root
