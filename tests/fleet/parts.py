"""Another version of the agent, with a part that does on request what real parts do in their own time."""

import shutil
from pathlib import Path

import backend.agent
from backend.agent.package import Package

PUPPET = """

def add_parts(agent):
    import threading, time
    from .runtime import Refusal

    serve_commands(agent)
    seen = {"settings": [], "sent": 0, "cancelled": 0}

    def refuse(call):
        raise Refusal("no room", "CPUSET_ERROR")

    def greet(settings):
        if settings == "bad":
            raise Refusal("these settings will not do")
        seen["settings"].append(settings)
        return settings

    def echo(call):
        done = threading.Event()
        call.on_input(lambda value: call.send(value) if value else done.set())
        call.on_cancel(done.set)
        done.wait()
        seen["cancelled"] += call.cancelled
        return "over"

    def flood(call):
        while not call.cancelled:
            call.send("x" * 10000)
            seen["sent"] += 1

    def step_clock(call, seconds):
        time.time = lambda real=time.time: real() + seconds

    agent.on_hello("puppet", greet)
    agent.handle("step_clock", step_clock)
    agent.handle("seen", lambda call: seen)
    agent.handle("refuse", refuse)
    agent.handle("crash", lambda call: 1 / 0)
    agent.handle("echo", echo)
    agent.handle("flood", flood)
    agent.handle("report", lambda call, bodies: [agent.report("note", body) for body in bodies])
    agent.handle("push", lambda call, bodies: [agent.push("note", body) for body in bodies])
    agent.handle("log", lambda call, lines: [log("x" * 4000) for _ in range(lines)])
"""


def other_version(folder, addition=PUPPET):
    copy = Path(folder, "backend", "agent")
    shutil.copytree(Path(backend.agent.__file__).parent, copy)
    (copy.parent / "__init__.py").touch()
    with open(copy / "main.py", "a") as main:
        main.write(addition)
    return Package(copy)
