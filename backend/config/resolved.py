"""A configuration written out in full, with its secrets hidden."""

import json
import re
from typing import Any

from msgspec.structs import fields

from backend.config.values import Duration, Section, Size

HIDDEN = "***"

_WORD = r"""(?:'(?:\\.|[^'])*'?|"(?:\\.|[^"])*"?|\\.|\S)+"""  # as a shell or libpq reads it
_SECRET_NAME = r"(?i:password|passwd|token|secret|api[_-]?key)"
_NAMED_SECRET = re.compile(
    rf"({_SECRET_NAME}\w*\s*=\s*|--[\w-]*{_SECRET_NAME}\s+|\bipmitool\b[^;&|\n]*?\s-P\s*){_WORD}"
)
_SECRET_HEADER = re.compile(rf"""((?:(?i:authorization)|-{_SECRET_NAME}):\s*)[^"'\n]+""")
_PASSWORD_IN_URL = re.compile(r"(://[^:/\s]*:).*(@)", re.DOTALL)
_HTTP_URL = re.compile(r"""(https?://)(?:[^\s/]*@)?([^\s/?#"']+)[^\s"']*""", re.IGNORECASE)


def hide_secrets(text: str) -> str:
    """Hides passwords and tokens, and all of a web address but its host: a webhook's path is its secret."""
    text = _HTTP_URL.sub(rf"\1\2/{HIDDEN}", text)
    text = _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}\2", text)
    text = _SECRET_HEADER.sub(rf"\1{HIDDEN}", text)
    return _NAMED_SECRET.sub(rf"\1{HIDDEN}", text)


def as_data(value: Any) -> Any:
    """Tables, lists and values. Sizes and durations keep their types."""
    if isinstance(value, Section):
        return {field.name: as_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple):
        return [as_data(item) for item in value]
    return hide_secrets(value) if isinstance(value, str) else value


def resolved(config: Section) -> str:
    """TOML that loads to the same configuration, but for its secrets."""
    return "\n".join(_table_lines(as_data(config), "")).strip() + "\n"


def _table_lines(table: dict[str, Any], prefix: str) -> list[str]:
    values, tables = [], []
    for key, value in table.items():
        if isinstance(value, dict):
            tables += ["", f"[{prefix}{key}]", *_table_lines(value, f"{prefix}{key}.")]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for item in value:
                tables += ["", f"[[{prefix}{key}]]", *_table_lines(item, f"{prefix}{key}.")]
        elif value is None:
            values.append(f"# {key} is not set")
        else:
            values.append(f"{key} = {_toml(value)}")
    return values + tables


def _toml(value: Any) -> str:
    if isinstance(value, Size):
        return _exactly(value, {"T": 1 << 40, "G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "B": 1})
    if isinstance(value, Duration):
        return _exactly(value, {"d": 86400, "h": 3600, "m": 60, "s": 1})
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _exactly(amount: float, units: dict[str, int]) -> str:
    """In the largest unit that needs no rounding."""
    for unit, size in units.items():
        if amount and amount % size == 0:
            return f'"{int(amount // size)}{unit}"'
    return f'"{amount:.12g}{unit}"'
