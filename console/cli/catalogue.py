"""Every command, and where it lives. Only the one that is asked for is imported."""

from importlib import import_module
lazy from difflib import get_close_matches

from backend.model.errors import UsageError
from console.cli.command import Command

# The command's words -> its module and name in console.cli.commands, and its line in the help.
SECTIONS = {
    "Getting started": {
        "": ("opening.open_console", "Open the console"),
        "demo": ("opening.demo", "Open the console on a throwaway cluster with sample jobs"),
        "init": ("configuring.init", "Write a configuration for this machine"),
        "config check": ("configuring.check", "Validate a configuration and print it resolved"),
        "doctor": ("doctor.doctor", "Test the database and each node"),
        "completion": ("completion.completion", "Print the completion script for a shell"),
    },
    "The server": {
        "up": ("server.up", "Start the server in the background"),
        "down": ("server.down", "Stop the server; jobs go on"),
        "serve": ("server.serve", "Run the server in the foreground"),
        "status": ("server.status", "Show the server's state"),
        "backup": ("server.backup", "Save the database to a file"),
        "restore": ("server.restore", "Replace the database with a backup"),
    },
    "Running and watching jobs": {
        "run": ("running.run", "Submit a job"),
        "exec": ("running.exec_step", "Run a further step inside a job"),
        "jobs": ("jobs.jobs", "List jobs"),
        "job": ("job.job", "Show one job"),
        "ps": ("job.ps", "List a job's processes"),
        "logs": ("logs.logs", "Print a job's output"),
        "history": ("samples.history", "Print a job's stored samples"),
        "monitor": ("samples.monitor", "Stream a job's samples until it ends"),
        "wait": ("waiting.wait", "Wait for a job to end or to reach a state"),
    },
    "Controlling jobs": {
        "suspend": ("control.suspend", "Freeze jobs"),
        "resume": ("control.resume", "Thaw jobs, or release their hold"),
        "hold": ("control.hold", "Keep waiting jobs from starting"),
        "kill": ("control.kill", "End jobs"),
        "requeue": ("control.requeue", "End jobs and submit them again"),
        "signal": ("control.signal", "Send a signal to jobs"),
        "set": ("control.set_limits", "Change a job's memory, CPUs or walltime"),
    },
    "Nodes": {
        "nodes": ("nodes.nodes", "List nodes"),
        "node state": ("nodes.state", "Set nodes Alive, Suspected, Absent or Dead"),
        "node drain": ("nodes.drain", "Keep new jobs off nodes"),
        "node undrain": ("nodes.undrain", "Let nodes take jobs again"),
        "node check": ("health.check", "Run the health checks now"),
        "node heal": ("health.heal", "Run the healing steps until the checks pass"),
        "node exec": ("health.exec_on_nodes", "Run a command on nodes and group identical output"),
        "node trust": ("nodes.trust", "Record the SSH host keys of nodes"),
        "topology": ("nodes.topology", "Show this machine's CPUs"),
    },
    "Queues and events": {
        "queue list": ("queues.list_queues", "List queues"),
        "queue start": ("queues.start", "Let a queue start jobs"),
        "queue stop": ("queues.stop", "Keep a queue from starting jobs"),
        "events": ("events.events", "Show the event log"),
        "event post": ("events.post", "Raise an event from a script"),
    },
}
LISTED = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
GROUPS = {name.split()[0] for name in LISTED if " " in name}
_PLACES = {name: place for name, (place, _) in LISTED.items()} | {
    "relay": "opening.relay",
    "complete": "completion.complete",
    "help": "overview.show_help",
}


def load(name: str) -> Command:
    module, attribute = _PLACES[name].split(".")
    command: Command = getattr(import_module(f"console.cli.commands.{module}"), attribute)
    return command


def split(words: list[str]) -> tuple[str, list[str]]:
    """The command's name, known or not, and the other words. Options may stand before the name."""
    start = 0
    while start < len(words) and words[start].startswith("-"):
        start += 2 if words[start] in ("--config", "--host") else 1
    name = words[start : start + 1]
    if name and name[0] in GROUPS:
        name += [word for word in words[start + 1 : start + 2] if not word.startswith("-")]
    return " ".join(name), words[:start] + words[start + len(name) :]


def choose(words: list[str]) -> tuple[Command, str, list[str]]:
    name, rest = split(words)
    if (not name or name in GROUPS) and {"-h", "--help"} & set(rest):
        name, rest = "help", name.split()
    if name not in _PLACES:
        raise UsageError(explain_unknown(name))
    return load(name), name, rest


def explain_unknown(name: str) -> str:
    group, _, verb = name.partition(" ")
    if group in GROUPS:
        verbs = [known.split()[1] for known in LISTED if known.startswith(f"{group} ")]
        # Only the verb is compared: the group's name alone would make any of its commands look close.
        if not get_close_matches(verb.lower(), verbs):
            return f"`corral {group}` needs one of: {', '.join(verbs)}"
    elsewhere = [known for known in LISTED if known.endswith(f" {name}")]
    close = elsewhere or get_close_matches(name.lower(), LISTED, n=1)
    advice = f"did you mean `corral {close[0]}`?" if close else "`corral --help` lists the commands"
    return f"unknown command {name!r}; {advice}"
