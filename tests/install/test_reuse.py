"""What one `create` takes over from an earlier one."""

import zipfile

import dsenv
from dsenv.install import fingerprint
from dsenv.install.environment import Environment
from tests.support.commands import cli, plain_version, write
from tests.support.packages import source_tree
from tests.support.registry import PYTHON


def test_the_fingerprint_holds_only_while_nothing_changes(solve, create):
    environment = Environment(create(solve("plain")))
    module = environment.site_packages(PYTHON) / "plain/__init__.py"
    for change in (
        module.touch,
        lambda: write(module.with_name("new.py"), ""),
        (environment.prefix / "bin/nvcc").unlink,
    ):
        fingerprint.note(environment)
        plain_version()
        assert fingerprint.is_unchanged(environment)
        change()
        assert not fingerprint.is_unchanged(environment)
    fingerprint.note(environment)
    assert dsenv.verify().failed and not fingerprint.is_unchanged(environment)


def test_two_packages_of_one_archive_do_not_share_a_cached_wheel(solve, create):
    with zipfile.ZipFile("repo.zip", "w") as archive:
        for name in ("first", "second"):
            for path, text in source_tree(name, "1.0").items():
                archive.writestr(f"repo/{name}/{path}", text)
    create(solve(*(f"{name} @ ./repo.zip#subdirectory={name}" for name in ("first", "second"))))
    cli("run", "python", "-c", "import first, second")
