"""The `dsenv` command, with all its subcommands."""

from __future__ import annotations

import click

from dsenv.cli.commands import attach, doctor, environment, fix, inspecting, project, review, solving, storage
from dsenv.cli.verbose import add_verbose_option


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dsenv")
def dsenv() -> None:
    """Solve, lock and prove a DeepSpeed environment for your GPU and driver.

    \b
      dsenv solve --gpu auto > env.lock
      dsenv create
      dsenv add transformers
      dsenv run -- deepspeed train.py

    Exit status: 0 yes; 1 no; 2 bad usage or input; 3 the network, disk or permissions failed.
    """


for command in (
    solving.detect,
    solving.plan,
    solving.solve,
    project.init,
    project.add,
    project.remove,
    environment.create,
    fix.fix,
    environment.verify,
    environment.run,
    environment.rollback,
    inspecting.why,
    inspecting.tree,
    inspecting.list_packages,
    inspecting.outdated,
    review.check,
    review.diff,
    review.export,
    doctor.doctor,
    attach.attach,
    attach.detach,
    storage.pack,
    storage.cache,
):
    dsenv.add_command(command)
add_verbose_option(dsenv)
