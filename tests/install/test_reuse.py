"""What one `create` takes over from an earlier one."""

import zipfile

import dsenv
from dsenv.install import last_report
from dsenv.install.environment import Environment
from dsenv.smoke.report import Step
from tests.support.commands import cli, plain_version, write
from tests.support.packages import source_tree
from tests.support.registry import PYTHON


def test_the_last_report_holds_only_while_nothing_changes(solve, create):
    lock = solve("plain")
    environment = Environment(create(lock))
    report = dsenv.Report(prefix=environment.prefix, stack=lock.stack, steps=(Step("a", "passed", ""),), level="build")
    module = environment.site_packages(PYTHON) / "plain/__init__.py"
    for change in (
        module.touch,
        lambda: write(module.with_name("new.py"), ""),
        (environment.prefix / "bin/nvcc").unlink,
    ):
        last_report.save(environment, "this machine", report)
        plain_version()
        assert last_report.load(environment, "this machine", lock).repeated and not last_report.load(
            environment, "another", lock
        )
        change()
        assert not last_report.load(environment, "this machine", lock)
    last_report.save(environment, "this machine", report)
    assert dsenv.verify().failed and not last_report.load(environment, "this machine", lock)


def test_two_packages_of_one_archive_do_not_share_a_cached_wheel(solve, create):
    with zipfile.ZipFile("repo.zip", "w") as archive:
        for name in ("first", "second"):
            for path, text in source_tree(name, "1.0").items():
                archive.writestr(f"repo/{name}/{path}", text)
    create(solve(*(f"{name} @ ./repo.zip#subdirectory={name}" for name in ("first", "second"))))
    cli("run", "python", "-c", "import first, second")
