"""A user's own settings for the console: the theme and the keys."""

import difflib
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from backend.model.errors import UsageError
from console.actions import ACTIONS, Keymap

THEMES = ("dark", "light")
_ALIASES = {"esc": "escape", "return": "enter", "pgup": "pageup", "pgdn": "pagedown", "del": "delete"}
_NAMED = r"enter|escape|tab|space|backspace|delete|insert|home|end|pageup|pagedown|up|down|left|right"
# Terminals send ctrl+h, ctrl+i and ctrl+m as backspace, tab and enter; ctrl+c always quits.
_KEY = re.compile(rf"(ctrl\+)?(shift\+)?({_NAMED}|f[1-9]|f1[0-2])|ctrl\+[abd-gj-ln-z]")


@dataclass(frozen=True)
class Preferences:
    theme: str = "dark"
    keymap: Keymap = field(default_factory=Keymap)


def preferences_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "corral", "console.toml")


def load_preferences(path: Path) -> Preferences:
    try:
        return _read(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except FileNotFoundError, NotADirectoryError:
        return Preferences()
    except OSError as error:
        if not os.path.exists(path):  # in a folder that this user cannot enter, as after `su`
            return Preferences()
        raise UsageError(f"{path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def _read(document: dict[str, object]) -> Preferences:
    for name in document.keys() - {"theme", "keys"}:
        raise UsageError(f"unknown setting {name!r}; there are theme and [keys]")
    theme = str(document.get("theme", "dark")).strip().lower()
    if theme not in THEMES:
        raise UsageError(f'theme is {theme!r}; use "dark" or "light"')
    table = document.get("keys", {})
    if not isinstance(table, dict):
        raise UsageError('keys must be a table: [keys], then lines such as job-kill = "ctrl+k"')
    keymap = Keymap({_action_id(name): _keys(name, keys) for name, keys in table.items()})
    if clash := keymap.clash():
        key, one, other = clash
        raise UsageError(
            f"{key!r} is the key of both {one.id} and {other.id}; give one of them another, or []"
        )
    return Preferences(theme, keymap)


def _action_id(name: str) -> str:
    action_id = name.strip().lower().replace("_", "-")
    if action_id in ACTIONS:
        return action_id
    near = difflib.get_close_matches(action_id, ACTIONS, n=1)
    fix = f"did you mean {near[0]}?" if near else "the console's help (?) lists them"
    raise UsageError(f"keys.{name} is no action; {fix}")


def _keys(name: str, value: object) -> list[str]:
    return [_key(name, key) for key in (value if isinstance(value, list) else [value])]


def _key(name: str, value: object) -> str:
    text = "space" if value == " " else str(value).strip()
    if len(text) == 1 and text.isprintable():
        return text
    key = re.sub(r"\s*[-+]\s*", "+", text.lower())
    key = _ALIASES.get(key, key)
    if re.fullmatch(r"shift\+[a-z]", key):
        return key[-1].upper()
    if not _KEY.fullmatch(key):
        raise UsageError(f'keys.{name}: {value!r} cannot be bound; use a key such as "x", "ctrl+k" or "f5"')
    return key
