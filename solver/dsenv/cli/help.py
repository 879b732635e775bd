"""The help: commands and options in groups, by task."""

from __future__ import annotations

import inspect

import click

_COMMANDS = {
    "Set a project up": "solve create sync lock init",
    "Work in it": "run shell add remove rollback",
    "Mend it": "fix doctor verify attach detach",
    "Ask": "plan why tree list outdated detect",
    "Review and ship": "check diff export pack cache",
}
# An option that is in no group stands first, among the command's own.
_OPTIONS = {
    "The machines": "--gpu --driver --glibc --platform --machine",
    "A cluster": "--slurm --hostfile --nodelist --launcher-args --node-timeout",
    "What to install": "--requirement --constraint --editable --override --extra --group --conda --channel",
    "The project's code": "--entry --ds-config --notes --as-of --skip-import --no-project --no-manifest",
    "The stack": "--python --cuda --gxx --ops --torch-index --cuda-channel --cuda-home --use-site",
    "What may be locked": "--exclude-newer --default-sources-only --no-prebuilt --accept",
    "Mirrors and the network": "--index-url --torch-index-url --index --find-links --channel-alias --channel-url "
    "--cert --proxy --offline --refresh",
    "General": "--json --table --verbose --help",
}
_FEWEST_IN_A_GROUP = 2
# What other tools call a command, with the way to do that here.
_ELSEWHERE = {
    "install": "`dsenv sync` installs the project, and `dsenv add NAME` adds a package to it.",
    "uninstall": "Use `dsenv remove NAME`.",
    "update upgrade": "Use `dsenv lock --upgrade`, and then `dsenv sync`.",
    "activate": "Use `dsenv shell`, or `source .dsenv/bin/activate`.",
    "exec": "Use `dsenv run -- COMMAND`.",
    "venv": "Use `dsenv sync`.",
    "pip": "Use `dsenv add NAME`, `dsenv remove NAME` or `dsenv list`.",
    "clean": "Use `dsenv cache prune`.",
    "version": "Use `dsenv --version`.",
    "help": "Use `dsenv --help`, or `dsenv COMMAND --help`.",
}


# The same for the options, with their commands.
_OPTIONS_ELSEWHERE = {
    ("sync", "--frozen"): "`dsenv create` installs the lock as it is.",
    ("run shell", "--frozen --locked"): "Use `dsenv sync --locked` or `dsenv create`, and then --no-sync.",
    ("add remove", "--dev"): "Use --group dev.",
    ("lock solve", "--check --locked"): "Use `dsenv check`.",
    ("sync run shell create", "--gpu --driver --python --extra --group --upgrade -U"): "Give that to `dsenv lock`.",
}


class Command(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(context, args)
        except click.NoSuchOption as error:
            for (commands, flags), way in _OPTIONS_ELSEWHERE.items():
                if self.name in commands.split() and error.option_name in flags.split():
                    raise click.UsageError(f"`{self.name}` has no {error.option_name}. {way}", context) from error
            raise

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        records = {}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
                records[next(flag for flag in parameter.opts if flag.startswith("--"))] = record
        groups = {}
        for title, flags in _OPTIONS.items():
            present = [flag for flag in flags.split() if flag in records]
            if len(present) >= _FEWEST_IN_A_GROUP:
                groups[title] = [records.pop(flag) for flag in present]
        for title, rows in {"Options": list(records.values()), **groups}.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class Program(click.Group):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary_of(self.commands[name])) for name in names.split()])
        click.Command.format_options(self, context, formatter)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        for names, way in _ELSEWHERE.items():
            if name in names.split() and not context.resilient_parsing:
                raise click.UsageError(f"There is no command `{name}`. {way}", context)
        return super().get_command(context, name)


def summary_of(command: click.Command) -> str:
    return inspect.cleandoc(command.help or "").partition("\n")[0]
