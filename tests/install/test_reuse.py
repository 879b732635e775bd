"""What one `create` takes over from an earlier one."""

import re
import zipfile

import pytest

import dsenv
from dsenv.install import state
from dsenv.install.environment import Environment
from dsenv.install.toolkit.build_settings import toolchain_digest
from dsenv.runtime.settings import TOOLCHAIN_PACKAGES
from tests.support.commands import cli, plain_version, write
from tests.support.packages import source_tree
from tests.support.registry import PYTHON

pytestmark = pytest.mark.journey


def test_the_fingerprint_holds_only_while_nothing_changes(solve, create):
    environment = Environment(create(solve("plain")))
    module = environment.site_packages(PYTHON) / "plain/__init__.py"
    for change in (
        module.touch,
        lambda: write(module.with_name("new.py"), ""),
        (environment.prefix / "bin/nvcc").unlink,
    ):
        state.note_files(environment)
        plain_version()
        assert state.is_unchanged(environment)
        change()
        assert not state.is_unchanged(environment)
    state.note_files(environment)
    assert dsenv.verify().failed and not state.is_unchanged(environment)


def test_two_packages_of_one_archive_do_not_share_a_cached_wheel(solve, create):
    with zipfile.ZipFile("repo.zip", "w") as archive:
        for name in ("first", "second"):
            for path, text in source_tree(name, "1.0").items():
                archive.writestr(f"repo/{name}/{path}", text)
    create(solve(*(f"{name} @ ./repo.zip#subdirectory={name}" for name in ("first", "second"))))
    cli("run", "python", "-c", "import first, second")


def test_only_the_toolchains_conda_packages_count_for_ops(solve, table):
    plain, with_more, with_aio = solve(), solve(conda=["hmmer", "numpy"]), solve(ops=["async_io"])
    assert toolchain_digest(plain) == toolchain_digest(with_more) != toolchain_digest(with_aio)
    for_ops = [name for op in table.ops.values() for name in (*op.conda, *op.toolkit)]
    for_ops += [f"{library.conda}-dev" for library in table.libraries]
    of_real = ["gxx_impl_linux-64", "libstdcxx-devel_linux-aarch64", "sysroot_linux-64", "cuda-cccl_linux-64", "python"]
    assert [name for name in (*for_ops, *of_real) if not re.fullmatch(TOOLCHAIN_PACKAGES, name)] == []
