"""The `dsenv` command, with all its subcommands."""

from __future__ import annotations

import click

from dsenv.cli.commands import attach, doctor, environment, fix, inspecting, project, review, running, solving, storage
from dsenv.cli.help import Program
from dsenv.cli.terminal import print_warnings
from dsenv.cli.verbose import add_verbose_option


@click.group(
    cls=Program,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit status: 0 yes; 1 no; 2 bad usage or input; 3 the network, disk or permissions failed.",
)
@click.version_option(package_name="dsenv")
@click.pass_context
def dsenv(context: click.Context) -> None:
    """Lock, install and prove a DeepSpeed environment that fits your GPU and your project.

    \b
      dsenv solve --gpu auto > env.lock
      dsenv create
      dsenv run -- deepspeed train.py
    """
    context.call_on_close(print_warnings)


for command in (
    solving.detect,
    solving.plan,
    solving.solve,
    solving.lock,
    project.init,
    project.add,
    project.remove,
    environment.create,
    fix.fix,
    environment.verify,
    running.sync,
    running.run,
    running.shell,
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
