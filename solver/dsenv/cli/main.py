"""The `dsenv` command."""

from __future__ import annotations

import click

from dsenv.cli import doctor, environment, fix, review, solving, storage
from dsenv.cli.errors import run_guarded
from dsenv.cli.verbose import add_verbose_option


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dsenv")
def dsenv() -> None:
    """Solve, lock and prove a DeepSpeed environment for your GPU and driver.

    \b
      dsenv solve --gpu auto > env.lock
      dsenv create
      dsenv run -- deepspeed train.py

    Exit status: 0 yes; 1 no; 2 bad usage or input; 3 the network, disk or permissions failed.
    """


for command in (
    solving.detect,
    solving.plan,
    solving.solve,
    environment.create,
    fix.fix,
    environment.verify,
    environment.run,
    review.check,
    review.diff,
    review.export,
    doctor.doctor,
    storage.pack,
    storage.cache,
):
    dsenv.add_command(command)
add_verbose_option(dsenv)


def main() -> None:
    run_guarded(dsenv, "dsenv")
