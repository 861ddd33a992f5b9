"""The help: the keys that this user has, those of the active pane first."""

from collections.abc import Collection, Sequence

from console import words
from console.actions import ACTIONS, Group
from console.desk import Desk
from console.spans import Line, apart, hanging
from console.widgets.dialogs import CANCEL, Box, key_hints

FILTER_EXAMPLE = "user:ana state:running node:n[01-04] mem>80% idle"


class Help(Box[None]):
    widest = 96

    def __init__(self, desk: Desk, live: Collection[str]) -> None:
        super().__init__("Help", key_hints(("↑↓", "scroll"), ("esc", "close")))
        self._desk = desk
        here = {ACTIONS[action_id].group for action_id in live}
        self._groups = sorted(Group, key=lambda group: group not in here)

    def rows(self, width: int) -> Sequence[Line]:
        lines: list[Line] = []
        for group in self._groups:
            actions = [a for a in ACTIONS.values() if a.group is group and not self._desk.refusal(a)]
            if actions:
                lines.append(((group.value, "bold"),))
                for action in actions:
                    keys = self._desk.keymap.shown(action.id, 2)
                    text = action.description + " (asks first)" * action.asks
                    lines.append(
                        apart(((f"  {keys:<16}", "accent"), (text, "")), ((f" {action.id}", "dim"),), width)
                    )
                lines.append(())
        signs = {
            "Job filter": f"{FILTER_EXAMPLE}; a plain word is looked for in ids and names",
            "Job states": "  ".join(f"{sign} {state}" for state, sign in words.JOB_SIGNS.items()),
            "Node states": "  ".join(f"{sign} {state}" for state, sign in words.NODE_SIGNS.items())
            + f"  {words.DRAINED_SIGN} drained",
            **{flag: f"The job {meaning}" for flag, meaning in words.FLAG_MEANINGS.items()},
            "Your own keys": 'In ~/.config/corral/console.toml, under [keys]: job-kill = "ctrl+k"',
        }
        lines.append((("Words and signs", "bold"),))
        for name, text in signs.items():
            lines += hanging(((f"  {name:<16}", "accent"),), text, "", width)
        return lines

    def press(self, key: str) -> None:
        if key in ("q", "enter", *CANCEL, *self._desk.keymap.keys["help"]):
            self.close(None)
        else:
            self.scroll(key)
