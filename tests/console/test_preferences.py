import re
from pathlib import Path

import pytest

from backend.model.errors import UsageError
from console.actions import ACTIONS
from console.preferences import load_preferences


def load(tmp_path, text):
    (tmp_path / "console.toml").write_text(text)
    return load_preferences(tmp_path / "console.toml")


def test_the_usual_keys_do_not_clash(tmp_path):
    assert load_preferences(tmp_path / "absent.toml").keymap.clash() is None


def test_keys_are_read_as_people_write_them(tmp_path):
    text = (
        'theme = "Light"\r\n[keys]\r\njob_kill = ["Ctrl-K", "F9"]\r\nquit = "shift+z"\r\nnode-heal = []\r\n'
    )
    preferences = load(tmp_path, text)
    keys = preferences.keymap.keys
    assert (preferences.theme, keys["job-kill"], keys["quit"], keys["node-heal"]) == (
        "light",
        ["ctrl+k", "f9"],
        ["Z"],
        [],
    )
    assert not preferences.keymap.actions("x")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[keys]\njob-kil = "x"', "did you mean job-kill?"),
        ('[keys]\njob-kill = "s"', "'s' is the key of both job-suspend and job-kill"),
        ('[keys]\njob-kill = "hyper+x"', "keys.job-kill: 'hyper+x' cannot be bound"),
        ('[keys]\njob-kill = "ctrl+c"', "cannot be bound"),
        ('theme = "pink"', 'use "dark" or "light"'),
        ("keys = 3", "keys must be a table"),
        ("colour = 1", "unknown setting 'colour'"),
        ("[keys", "at end of document"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(tmp_path, text, said):
    with pytest.raises(UsageError, match=f"console.toml: .*{re.escape(said)}"):
        load(tmp_path, text)


def test_the_manual_lists_every_action_with_its_keys():
    manual = (Path(__file__).parents[2] / "docs/console.md").read_text(encoding="utf-8")
    for action in ACTIONS.values():
        keys = " ".join(f"`{key}`" for key in action.keys.split())
        assert (
            f"\n| {keys} | {action.description}{' (asks first)' * action.asks} | `{action.id}` |\n" in manual
        )
