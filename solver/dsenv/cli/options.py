"""The options that several commands share. A group of them arrives as one argument."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsenv.inputs.root import LOCK, PREFIX, find_root

if TYPE_CHECKING:
    from dsenv.fetch.site import Site
    from dsenv.install.generations.folder import Generations
    from dsenv.model.request import Request

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def in_project(name: str) -> str:
    """Return the path of a file at the top of the project that the current folder belongs to."""
    return os.path.relpath(os.path.join(find_root(), name))


def is_given(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source not in (None, click.core.ParameterSource.DEFAULT)


def _project_lock(context: click.Context, parameter: click.Parameter, value: str) -> str:
    return value if is_given("lock") else in_project(LOCK)


def _project_prefix(context: click.Context, parameter: click.Parameter, value: str) -> str:
    """Another lock than the project's, or a bundle, is installed in the current folder."""
    lock = context.params.get("lock") if is_given("lock") else None
    is_other = is_given("bundle") or (lock and os.path.abspath(lock) != os.path.abspath(in_project(LOCK)))
    return value if is_given("prefix") or is_other else in_project(PREFIX)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
prefix = click.option(
    "-p",
    "--prefix",
    default=PREFIX,
    type=click.Path(),
    callback=_project_prefix,
    help="The environment's folder (.dsenv). If there is no .dsenv yet, a folder outside the project is remembered.",
)
lock = click.argument("lock", default=LOCK, type=click.Path(), callback=_project_lock, is_eager=True)
lock_option = click.option(
    "--lock",
    default=LOCK,
    type=click.Path(),
    callback=_project_lock,
    help="The lock. The default is the one that the environment was made from, or else the project's env.lock.",
)
env = click.option("--env", metavar="NAME", help="One of the lock's environments.")
smoke = click.option("--smoke/--no-smoke", default=True, help="Run the proof (the default), or only install.")
table = click.option("--table", type=click.Path(), envvar="DSENV_TABLE", help="Your own rows, laid over the table.")
ignore_gpu = click.option(
    "--ignore-gpu", is_flag=True, help="Leave this machine's GPU out: the environment is for other nodes."
)


def group(argument: str, build: Callable[..., Any], *parameters: click.Parameter) -> Decorator:
    """Return a decorator that adds `parameters` to a command, which gets what `build` makes of them as `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> Any:
            own = {parameter.name: values.pop(parameter.name) for parameter in parameters if parameter.name}
            return command(**values, **{argument: build(**own)})

        gather.__click_params__ = [*getattr(command, "__click_params__", ()), *reversed(parameters)]  # type: ignore[attr-defined]
        return gather

    return decorate


def option(*names: str, metavar: str, help: str, **settings: Any) -> click.Option:
    return click.Option(names, metavar=metavar, help=help, **settings)


def _request(**values: Any) -> Request:
    from dsenv.model.request import Request

    values["ops"] = [name.strip() for entry in values["ops"] for name in entry.split(",") if name.strip()]
    if values["cuda_home"]:
        values["cuda_home"] = os.path.abspath(values["cuda_home"])
    return Request(**{name: value for name, value in values.items() if value})


request = group(
    "request",
    _request,
    click.Argument(["requirements"], nargs=-1),
    option(
        "-r",
        "--requirement",
        "files",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="requirements.txt, pyproject.toml, setup.py, setup.cfg, environment.yml, a lock or a listing.",
    ),
    option(
        "-c",
        "--constraint",
        "constraint_files",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="A constraints file.",
    ),
    option(
        "-e",
        "--editable",
        "editables",
        metavar="DIR",
        multiple=True,
        type=click.Path(),
        help="A folder to install in place.",
    ),
    option(
        "--override",
        "overrides",
        metavar="REQ",
        multiple=True,
        help="Replace what other packages declare about this one. Repeatable.",
    ),
    option("--extra", "extras", metavar="NAME", multiple=True, help="An extra of an input file, or of a local folder."),
    option("--group", "groups", metavar="NAME", multiple=True, help="A dependency group of the pyproject.toml."),
    option("--conda", metavar="SPEC", multiple=True, help="A further conda package."),
    option("--channel", "channels", metavar="NAME", multiple=True, help="A further conda channel."),
    option(
        "--exclude-newer",
        metavar="DATE",
        help="Use only PyPI releases up to this day, or older than a span such as '7 days'.",
    ),
    click.Option(
        ["--default-sources-only"], is_flag=True, help="Leave out, and name, what is not from PyPI or conda-forge."
    ),
    click.Option(["--no-prebuilt"], is_flag=True, help="Compile extensions, and lock no wheel from their releases."),
    option(
        "--use-site",
        metavar="NAME",
        multiple=True,
        help="Use the site's own mpi, ffmpeg or rust, and leave conda's out. Repeatable.",
    ),
    option("--python", metavar="VERSION", help="The Python version, or a range."),
    option(
        "--ops", metavar="OP,OP", multiple=True, help="DeepSpeed ops to provide for, besides cpu_adam and fused_adam."
    ),
    option(
        "--ds-config",
        "ds_configs",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="A DeepSpeed config, or accelerate's YAML. Its ops are built, and the proof trains with it. Repeatable.",
    ),
    option(
        "--entry",
        "entries",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="An entry script, in place of those that dsenv finds. Repeatable.",
    ),
    option(
        "--notes",
        metavar="FILE",
        multiple=True,
        type=click.Path(),
        help="A README, script or list whose pins are preferred, and do not bind. Repeatable.",
    ),
    option("--as-of", metavar="DATE", help="Prefer the fast-moving packages' releases of this day."),
    option(
        "--skip-import",
        "skip_imports",
        metavar="NAME",
        multiple=True,
        help="This package need not import. It is listed as not proven. Repeatable.",
    ),
    option("--accept", metavar="RULE", multiple=True, help="Lock this known fault all the same. Repeatable."),
    option("--cuda", metavar="VERSION", help="The toolkit's version."),
    option("--gxx", metavar="VERSION", help="The g++ major version."),
    option(
        "--torch-index",
        metavar="pypi|pytorch",
        type=click.Choice(["pypi", "pytorch"]),
        help="Where torch must come from.",
    ),
    option(
        "--cuda-channel",
        metavar="conda-forge|nvidia",
        type=click.Choice(["conda-forge", "nvidia"]),
        help="Where the toolkit must come from.",
    ),
    option(
        "--cuda-home", metavar="DIR", type=click.Path(), help="Solve around this toolkit instead of installing one."
    ),
)


def _site(indexes: tuple[str, ...], channel_urls: tuple[str, ...], **values: Any) -> Site:
    from dsenv.fetch.site import Site
    from dsenv.fetch.urls import named_urls

    for flag, entries in (("--index", indexes), ("--channel-url", channel_urls)):
        if any(not named_urls([entry]) for entry in entries):
            raise click.UsageError(f"{flag} takes NAME=URL: the lock holds the name, never the address.")
    if values["cert"]:
        values["cert"] = str(Path(values["cert"]).resolve())
    return Site(
        indexes=named_urls(indexes),
        channels=named_urls(channel_urls),
        **{key: value for key, value in values.items() if value},
    )


site = group(
    "site",
    _site,
    option("--index-url", metavar="URL", help="A mirror of PyPI."),
    option("--torch-index-url", metavar="URL", help="A mirror of the PyTorch index: the folder above cu118/."),
    option("--index", "indexes", metavar="NAME=URL", multiple=True, help="A private index. Repeatable."),
    option("--find-links", metavar="DIR|URL", multiple=True, help="A folder or a page of wheels. Repeatable."),
    option("--channel-alias", metavar="URL", help="A mirror that holds every conda channel."),
    option(
        "--channel-url",
        "channel_urls",
        metavar="NAME=URL",
        multiple=True,
        help="A mirror of one conda channel. Repeatable.",
    ),
    option("--cert", metavar="FILE", type=click.Path(exists=True, dir_okay=False), help="A CA bundle."),
    option("--proxy", metavar="URL", help="An HTTP proxy."),
    click.Option(["--offline"], is_flag=True, envvar="DSENV_OFFLINE", help="Use only what is cached."),
    click.Option(["--refresh"], is_flag=True, help="Ask again what the registries said in the last ten minutes."),
)
CHANGE_SOURCE = "Let this package, or all of this index or channel, change its source. Repeatable."
cuda_home_here = click.option(
    "--cuda-home", type=click.Path(), help="Where the site's toolkit is here, if the lock was solved around one."
)


def lock_for(lock: str, prefix: str) -> Path:
    """Return the lock that --lock names, or else the one that the environment was made from, or else the project's."""
    from dsenv.install.generations.folder import Generations
    from dsenv.install.place import lock_file_of

    generations = Generations.at(prefix)
    origin = lock_file_of(generations, generations.current) if generations.current and not is_given("lock") else None
    return Path(os.path.relpath(origin) if origin and origin.exists() else lock)


def remember_prefix(lock: str | Path, generations: Generations) -> None:
    """Make an environment outside the project its own, if it is of the project's lock and the project has none.

    One that --env names is one of several, and so is not the project's own.
    """
    from dsenv.cli.terminal import say
    from dsenv.install.place import link_from

    usual = Path(in_project(PREFIX))
    is_of_project = os.path.abspath(lock) == os.path.abspath(in_project(LOCK))
    is_outside = not generations.prefix.is_relative_to(usual.parent.resolve())
    if not is_of_project or not is_outside or is_given("env") or os.path.lexists(usual):
        return
    if generations.current and link_from(usual, generations.prefix):
        say("note", f"{usual} now leads to {generations.prefix}, so later commands need no -p.")


def command(name: str, lock: str | None, prefix: str, env: str = "") -> str:
    """Return a command for a hint. It names the lock and the folder where they are not the defaults."""
    is_usual_lock = lock is None or os.path.abspath(lock) == os.path.abspath(in_project(LOCK))
    is_usual_prefix = os.path.realpath(prefix) == os.path.realpath(in_project(PREFIX) if is_usual_lock else PREFIX)
    words = ["dsenv", name, *([] if is_usual_lock else [str(lock)]), *([] if is_usual_prefix else ["-p", prefix])]
    return shlex.join([*words, "--env", env] if env else words)
