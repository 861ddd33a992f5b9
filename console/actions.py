"""The one table of actions, which feeds the keys, the footer, the palette and the help."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

Handlers = dict[str, Callable[[], object]]  # by action id


class Group(StrEnum):
    JOB = "A job, or the marked jobs"
    NODE = "A node, or the marked nodes"
    QUEUE = "A queue, or the marked queues"
    JOBS = "The list of jobs"
    TABLE = "Tables"
    MAP = "The node map"
    OUTPUT = "A job's output"
    GRAPH = "Graphs"
    MOVE = "Moving"
    APP = "Everywhere"


_ALWAYS = {Group.APP, Group.MOVE, Group.GRAPH}
# Groups that can be live at once, and so cannot share a key.
CONTEXTS = (
    _ALWAYS | {Group.TABLE, Group.JOBS, Group.JOB, Group.NODE},
    _ALWAYS | {Group.TABLE, Group.MAP, Group.NODE},
    _ALWAYS | {Group.TABLE, Group.QUEUE},
    _ALWAYS | {Group.OUTPUT, Group.JOB},
)


@dataclass(frozen=True)
class Action:
    id: str
    group: Group
    keys: str  # separated by spaces; the first is the one shown
    description: str
    label: str = ""  # in the footer; an action without one is left out of it
    needs: str | None = None  # its name in `Session.refusals`; read-only mode has no such action
    asks: bool = False  # always waits for a yes, which the help says


_JOB, _NODE, _QUEUE, _JOBS, _TABLE, _MAP, _OUTPUT, _GRAPH, _MOVE, _APP = Group

# The footer shows as many as fit, in this order.
_ACTIONS = (
    Action("open", _MOVE, "enter", "Open the selected row", "open"),
    Action("job-suspend", _JOB, "s", "Suspend", "suspend", "suspend"),
    Action("job-resume", _JOB, "r", "Resume, or release a hold", "resume", "resume"),
    Action("job-kill", _JOB, "x", "Kill", "kill", "kill", asks=True),
    Action("node-heal", _NODE, "H", "Heal: run the healing steps", "heal", "heal", asks=True),
    Action("node-check", _NODE, "c", "Run the health checks", "check", "check"),
    Action("node-drain", _NODE, "d", "Drain: take no new jobs", "drain", "drain"),
    Action("node-undrain", _NODE, "u", "Undrain: take jobs again", "undrain", "undrain"),
    Action("queue-stop", _QUEUE, "s", "Stop: start no more jobs", "stop", "queue", asks=True),
    Action("queue-start", _QUEUE, "r", "Start", "start", "queue"),
    Action("map-colour", _MAP, "v", "Colour by state, CPU or memory", "colour"),
    Action("filter", _TABLE, "/", "Filter as you type", "filter"),
    Action("finished", _JOBS, "a", "Show or hide finished jobs", "finished"),
    Action("search", _OUTPUT, "/", "Search", "search"),
    Action("search-next", _OUTPUT, "n", "Next match", "next"),
    Action("search-previous", _OUTPUT, "N", "Previous match"),
    Action("follow", _OUTPUT, "f", "Follow the end", "follow"),
    Action("back", _APP, "escape", "Go back, or clear marks and the filter"),
    Action("next-pane", _APP, "tab", "Next pane", "pane"),
    Action("palette", _APP, ": ctrl+p", "Find an action by name", "commands"),
    Action("maximise", _APP, "z", "Maximise the pane, or restore it", "maximise"),
    Action("sort", _TABLE, "o", "Sort by a column", "sort"),
    Action("mark", _TABLE, "space", "Mark the row, or unmark it", "mark"),
    Action("job-output", _JOB, "L", "Show its output", "output"),
    Action("zoom-in", _GRAPH, "+ =", "Zoom in", "zoom in"),
    Action("zoom-out", _GRAPH, "-", "Zoom out", "zoom out"),
    Action("earlier", _GRAPH, "[", "Pan to earlier", "earlier"),
    Action("later", _GRAPH, "]", "Pan to later", "later"),
    Action("live", _GRAPH, "0", "Return to the latest samples"),
    Action("group", _JOBS, "b", "Group by user, by queue, or not at all", "group"),
    Action("metric", _GRAPH, "m", "Graph another metric", "metric"),
    Action("per-node", _GRAPH, "p", "A line per node, or the total", "per node"),
    Action("job-set", _JOB, "e", "Change its memory, CPUs or time", "limits", "set"),
    Action("job-suspend-for", _JOB, "S", "Suspend for a while", needs="suspend-for"),
    Action("job-hold", _JOB, "w", "Hold: keep it waiting", needs="hold"),
    Action("job-requeue", _JOB, "Q", "Requeue: kill and run again", needs="requeue", asks=True),
    Action("job-signal", _JOB, "K", "Send a signal", needs="signal", asks=True),
    Action("job-exec", _JOB, "X", "Run a command inside it (exec)", needs="exec"),
    Action(
        "node-alive", _NODE, "U", "Return to service: set Alive and undrain", "in service", "state", asks=True
    ),
    Action("node-state", _NODE, "E", "Set the state", "state", "state", asks=True),
    Action("node-heal-plan", _NODE, "D", "Show what healing would do (dry run)", needs="heal"),
    Action("node-exec", _NODE, "C", "Run a command (exec)", needs="node-exec", asks=True),
    Action("node-trust", _NODE, "t", "Trust its SSH host key", needs="trust", asks=True),
    Action("mark-all", _TABLE, "* ctrl+a", "Mark every row that matches the filter"),
    Action("sort-memory", _TABLE, "M", "Sort by memory"),
    Action("sort-cpu", _TABLE, "P", "Sort by CPU"),
    Action("sort-next", _TABLE, ">", "Sort by the next column"),
    Action("sort-previous", _TABLE, "<", "Sort by the previous column"),
    Action("sort-invert", _TABLE, "i", "Invert the order"),
    Action("up", _MOVE, "up k", "Up"),
    Action("down", _MOVE, "down j", "Down"),
    Action("left", _MOVE, "left h", "Left"),
    Action("right", _MOVE, "right l", "Right"),
    Action("page-up", _MOVE, "pageup ctrl+b ctrl+u", "A page up"),
    Action("page-down", _MOVE, "pagedown ctrl+f ctrl+d", "A page down"),
    Action("top", _MOVE, "home g", "To the top"),
    Action("bottom", _MOVE, "end G", "To the bottom"),
    Action("previous-pane", _APP, "shift+tab", "Previous pane"),
    Action("view-overview", _APP, "1", "Show the overview"),
    Action("view-jobs", _APP, "2", "Show the jobs"),
    Action("view-nodes", _APP, "3", "Show the nodes"),
    Action("view-map", _APP, "4", "Show the node map"),
    Action("view-queues", _APP, "5", "Show the queues"),
    Action("view-events", _APP, "6", "Show the events"),
    Action("attention", _APP, "!", "Go to what needs attention"),
    Action("activity", _APP, "A", "Show or hide the results of your actions"),
    Action("run", _APP, "R", "Run a job", "run", "run"),
    Action("post-event", _APP, "ctrl+e", "Post an event", needs="post-event", asks=True),
    Action("theme", _APP, "T", "Switch between the dark and light themes"),
    Action("help", _APP, "? f1", "Show the keys"),
    Action("quit", _APP, "q", "Quit; jobs go on"),
)
ACTIONS = {action.id: action for action in _ACTIONS}

_KEY_NAMES = {"escape": "esc", "up": "↑", "down": "↓", "left": "←", "right": "→"}


class Keymap:
    """The keys of each action: the table's, or the user's own."""

    def __init__(self, rebound: Mapping[str, list[str]] | None = None) -> None:
        self.keys = {action.id: action.keys.split() for action in _ACTIONS} | dict(rebound or {})
        self._by_key: dict[str, list[Action]] = {}
        for action in _ACTIONS:
            for key in dict.fromkeys(self.keys[action.id]):
                self._by_key.setdefault(key, []).append(action)

    def actions(self, key: str) -> list[Action]:
        return self._by_key.get(key, [])

    def shown(self, action_id: str, most: int | None = 1) -> str:
        return " ".join(_KEY_NAMES.get(key, key) for key in self.keys[action_id][:most])

    def clash(self) -> tuple[str, Action, Action] | None:
        """A key that would mean two things at once."""
        for key, actions in self._by_key.items():
            for context in CONTEXTS:
                live = [action for action in actions if action.group in context]
                if len(live) > 1:
                    return key, live[0], live[1]
        return None
