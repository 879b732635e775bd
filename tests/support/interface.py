"""Describe the command line and the Python API as data.

At a release, `python -m tests.support.interface > tests/samples/interface-N.json` records them.
"""

import dataclasses
import inspect
import json

import click

import dsenv
from dsenv.cli.group import dsenv as main_command


def describe_commands(command=main_command, path="dsenv"):
    """Return every command's arguments in order, and its options by each of their spellings."""
    arguments, options = [], {}
    for parameter in command.params:
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        described = {"required": parameter.required, "default": default or None, "values": parameter.nargs}
        if isinstance(parameter, click.Argument):
            arguments.append(described)
            continue
        described |= {"flag": parameter.is_flag, "repeatable": parameter.multiple, "variable": parameter.envvar}
        described["choices"] = list(getattr(parameter.type, "choices", ()))
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            options[spelling] = described
    commands = {path: {"arguments": arguments, "options": options}}
    for name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{path} {name}")
    return commands


def describe_signature(function):
    """Return the parameters in order. A default that is not plain data is recorded only as being there."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        described = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            is_plain = parameter.default is None or isinstance(parameter.default, str | int | float | tuple)
            described["default"] = repr(parameter.default) if is_plain else "an object"
        parameters.append(described)
    return parameters


def public_attributes(kind):
    """Return the names of a class's fields, properties and methods."""
    names = {name for base in kind.__mro__ if base.__module__.startswith("dsenv") for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def describe_api():
    """Return the signature of each public name and public method, and each public class's attributes."""
    signatures, attributes = {}, {}
    for name in dsenv.__all__:
        thing = getattr(dsenv, name)
        signatures[name] = describe_signature(thing)
        if inspect.isclass(thing):
            attributes[name] = public_attributes(thing)
            for attribute in attributes[name]:
                if inspect.isfunction(method := getattr(thing, attribute, None)):
                    signatures[f"{name}.{attribute}"] = describe_signature(method)
    return {"signatures": signatures, "attributes": attributes}


if __name__ == "__main__":
    sections = {"commands": describe_commands(), **describe_api()}
    blocks = []
    for title, entries in sections.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        blocks.append(f"{json.dumps(title)}: {{\n{lines}\n}}")
    print("{" + ",\n".join(blocks) + "}")
