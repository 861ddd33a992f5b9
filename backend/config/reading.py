"""Turns TOML's tables into sections, with an error that names the key and the fix."""

from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec.structs import fields

from backend.config.values import Duration, Section, Size
from backend.model.errors import CorralError
from backend.model.units import parse_duration, parse_size

_FORMS = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    Size: 'a size such as "4G"',
    Duration: 'a duration such as "90s"',
}


class BadKey(CorralError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)


def _suggest(word: str, known: list[str]) -> str:
    close = get_close_matches(word.lower().replace("-", "_"), known, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"


def _without_none(kind: Any) -> Any:
    """TOML has no null: an optional key is left out."""
    if get_origin(kind) in (Union, UnionType):
        others = [option for option in get_args(kind) if option is not NoneType]
        if len(others) == 1:
            return others[0]
    return kind


def read(value: Any, kind: Any, key: str = "") -> Any:
    kind = _without_none(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and issubclass(kind, Section):
        return _read_section(value, kind, key)
    if origin is tuple and arguments[-1] is ...:
        items = value if isinstance(value, list) else [value]
        return tuple(read(item, arguments[0], f"{key}[{place}]") for place, item in enumerate(items, 1))
    if origin is Literal:
        return _read_choice(value, arguments, key)
    if kind in (Size, Duration):
        return _read_quantity(value, kind, key)
    if isinstance(value, str) and "\0" in value:
        raise BadKey(key, "holds a NUL character; remove it")
    try:
        return msgspec.convert(value, kind, strict=False)  # "10" is as good as 10
    except msgspec.ValidationError as error:
        raise BadKey(key, f"must be {_form(kind) or error}") from None


def _form(kind: Any) -> str | None:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        base, limits = arguments
        bounds = {"at least": limits.ge, "at most": limits.le}
        wanted = [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
        return ", ".join([_form(base) or "a value", *wanted])
    if origin is tuple:
        return f"a list of {len(arguments)} values, each {_form(arguments[0])}"
    return _FORMS.get(kind)


def _read_choice(value: Any, choices: tuple[str, ...], key: str) -> str:
    word = str(value).strip().lower()
    if word in choices:
        return word
    raise BadKey(key, f"cannot be {str(value)!r}; " + _suggest(word, list(choices)))


def _read_quantity(value: Any, kind: type[Size] | type[Duration], key: str) -> Size | Duration:
    if isinstance(value, bool | list | dict):
        raise BadKey(key, f"must be {_FORMS[kind]}")
    try:
        amount = Size(parse_size(str(value))) if kind is Size else Duration(parse_duration(str(value)))
    except CorralError as error:
        raise BadKey(key, str(error) if isinstance(value, str) else f"{error}, in quotes") from None
    if not amount and key.endswith(("timeout", "interval")):
        raise BadKey(key, "must be longer than 0s; remove the key for its default")
    return amount


def _read_section(table: Any, kind: type[Section], key: str) -> Section:
    if not isinstance(table, dict):
        raise BadKey(key, f"must be a table; {_header_for(key)}")
    known = {field.encode_name: field for field in fields(kind)}
    prefix = f"{key}." if key else ""
    for name in table:
        if name not in known:
            raise BadKey(prefix + name, "unknown key; " + _advise(name, kind, top=not key))
    for name, field in known.items():
        if field.required and name not in table:
            raise BadKey(key, f"lacks the key {name}; add it as {_form(field.type) or 'a list'}")
    values = {known[name].name: read(value, known[name].type, prefix + name) for name, value in table.items()}
    try:
        return kind(**values)
    except (ValueError, CorralError) as error:  # from the section's own __post_init__
        raise BadKey(key, str(error)) from None


def _header_for(key: str) -> str:
    name, listed, _ = key.partition("[")
    return f"put its keys under a line [[{name}]]" if listed else f"put its keys under one line [{name}]"


def _advise(name: str, kind: type[Section], top: bool) -> str:
    for field in fields(kind) if top else ():
        if isinstance(field.type, type) and name in getattr(field.type, "__struct_fields__", ()):
            return f"it belongs under [{field.name}]"
    return _suggest(name, list(kind.__struct_encode_fields__))
