"""The `-v` option, which shows dsenv's log on stderr."""

from __future__ import annotations

import logging

import click

from dsenv.cli.terminal import print_to_stderr, printable
from dsenv.util.log import log


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage()).replace("\n", "\n          ")
        print_to_stderr(f"[{record.relativeCreated / 1000:6.2f}s] {message}")


def _show_log(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    if is_given and not log.handlers:
        log.addHandler(_StderrHandler())
        log.setLevel(logging.DEBUG)


def add_verbose_option(command: click.Command) -> None:
    """Give the command `-v`, and each of its subcommands too."""
    help_text = "Show every reason and check, and log the work on stderr."
    option = click.Option(["-v", "--verbose"], is_flag=True, expose_value=False, callback=_show_log, help=help_text)
    command.params.append(option)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_verbose_option(subcommand)
