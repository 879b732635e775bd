"""Take the values that a Python program would pass, and refuse the others with an InputError."""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, NoReturn, TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsenv.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
_SPELT_AS_TEXT = (Version, SpecifierSet, Requirement, datetime.date)


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    """The value itself is not shown, as it may hold a credential."""
    raise InputError("bad-request", f"`{name}` takes {wanted}, and not a value of the type {type(value).__name__}.")


def as_text(name: str, value: object) -> str:
    """Return a string, a path, a number, a version or a day as text. None is ""."""
    if value is None:
        return ""
    if isinstance(value, float) and name in ("python", "driver", "glibc") and re.search(r"\.\d$", str(value)):
        raise InputError("bad-request", f"`{name}` must be in quotes here: as a number, {value}0 is {value} too.")
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
    elif isinstance(value, (int, float, *_SPELT_AS_TEXT)) and not isinstance(value, bool):
        text = str(value)
    else:
        refuse(name, "text", value)
    if "\0" in text:
        raise InputError("bad-request", f"`{name}` holds a null character.")
    return text


def as_texts(name: str, values: object) -> tuple[str, ...]:
    """Do as `as_text` does, for one value or for several."""
    return tuple(as_text(name, value) for value in one_or_many(name, values))


def one_or_many(name: str, values: object) -> tuple[object, ...]:
    if isinstance(values, Mapping):
        refuse(name, "one value or a list", values)
    if isinstance(values, Iterable) and not isinstance(values, (str, bytes, *_SPELT_AS_TEXT)):
        return tuple(values)
    return () if values is None else (values,)


def as_path(name: str, value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        refuse(name, "a path", value)
    return as_text(name, value)


def as_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        refuse(name, "a number that is 0 or more", value)
    return value


def of_type(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        refuse(name, f"a {kind.__name__}", value)
    return value


def tidy_fields(thing: DataclassInstance) -> None:
    """Give each field of a frozen dataclass the type of its default. One whose default is made anew is a mapping."""
    for field in fields(thing):
        name, default, value = field.name, field.default, getattr(thing, field.name)
        if default == ():
            value = as_texts(name, value)
        elif isinstance(default, str):
            value = as_text(name, value)
        elif default is False:
            value = bool(value)
        elif isinstance(default, int):
            value = as_number(name, value)
        elif is_dataclass(default):
            value = of_type(name, value, type(default))
        else:
            pairs = of_type(name, value or {}, Mapping).items()  # type: ignore[type-abstract]
            value = {as_text(name, key): as_text(name, text) for key, text in pairs}
        object.__setattr__(thing, name, value)
