"""Shell completion. The scripts only ask `corral complete`, so they never go out of date."""

from collections.abc import Iterable

from backend.api.client import Client
from backend.api.jobs import WatchJobs
from backend.api.nodes import ListNodes, ListQueues
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.model.jobs import JobState
from backend.model.nodes import NodeState
from console.cli import catalogue
from console.cli.command import CONFIG, Argument, Options, command
from console.cli.values import one_of

SCRIPTS = {
    "bash": """\
_corral() {
    local IFS=$'\\n'
    COMPREPLY=($(corral complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null | while read -r word; do
        printf '%q\\n' "$word"
    done))
}
complete -o default -F _corral corral""",
    "zsh": """\
#compdef corral
_corral() {
    local -a found
    found=(${(f)"$(corral complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _corral ]]; then _corral; else compdef _corral corral; fi""",
    "fish": """\
function __corral_complete
    set -l current (commandline -ct)
    set -l found (corral complete -- (commandline -opc)[2..] "$current" 2>/dev/null)
    if set -q found[1]; printf '%s\\n' $found; else; __fish_complete_path "$current"; end
end
complete -c corral -f -a '(__corral_complete)'""",
}
PATIENCE = 2
NEWEST_JOBS = 200


@command(
    Argument("shell", metavar="bash|zsh|fish", read=one_of(SCRIPTS), help="the shell"),
    examples=(
        'eval "$(corral completion bash)"    # in ~/.bashrc',
        'eval "$(corral completion zsh)"     # in ~/.zshrc, after compinit',
        "corral completion fish > ~/.config/fish/completions/corral.fish",
    ),
)
def completion(options: Options) -> None:
    """Print the script that completes commands, options, job ids and node names."""
    print(SCRIPTS[options.shell])


@command(program=True, examples=("corral complete -- node dr",))
def complete(options: Options) -> None:
    """Print the words that could finish the last one."""
    *before, current = options.program
    for word in dict.fromkeys(_candidates(before, current)):
        if word.startswith(current) and word.isprintable():
            print(word)


def _candidates(before: list[str], current: str) -> Iterable[str]:
    name, rest = catalogue.split(before)
    if "--" in rest:
        return ()
    if name in catalogue.GROUPS:
        return (known.split()[1] for known in catalogue.LISTED if known.startswith(f"{name} "))
    if name not in catalogue.LISTED:
        return ()
    chosen = catalogue.load(name)
    if current.startswith("-"):
        return chosen.long_options
    arguments = (*chosen.arguments, CONFIG)
    valued = {
        word: argument for argument in arguments if "metavar" in argument.settings for word in argument.names
    }
    if rest and rest[-1].startswith("-") and rest[-1] in valued:
        return _values(name, valued[rest[-1]])
    if not name:
        return (known.split()[0] for known in catalogue.LISTED if known)
    given = sum(
        word[:1] != "-" and option not in valued for option, word in zip(["", *rest], rest, strict=False)
    )
    for place, argument in enumerate(argument for argument in arguments if argument.names[0][0] != "-"):
        if place == given or argument.settings.get("nargs") == "*":
            return _values(name, argument)
    return ()


def _values(command: str, argument: Argument) -> Iterable[str]:
    kind: str = argument.settings["metavar"]
    if "|" in kind:
        return kind.split("|")
    if kind == "STATE":
        return [state.lower() for state in (NodeState if command == "node state" else JobState)]
    try:
        with Client(Home.find()) as client:
            client.socket.settimeout(PATIENCE)
            if kind == "ID":
                newest = WatchJobs(
                    finished=command in ("job", "logs", "history", "events", "requeue"),
                    descending=True,
                    limit=NEWEST_JOBS,
                )
                return [job.id for job in next(client.stream(newest)).rows]
            if kind == "NODESET" or "--node" in argument.names:
                return [node.name for page in client.stream(ListNodes()) for node in page]
            if "--queue" in argument.names or command.startswith("queue "):
                return [queue.name for queue in client.call(ListQueues())]
    except CorralError, OSError:
        pass
    return ()
