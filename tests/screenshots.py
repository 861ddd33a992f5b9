"""Regenerates screenshots/ from the console on the demonstration's cluster: `python -m tests.screenshots`."""

import argparse
import asyncio
import os
import shutil
import sys
from pathlib import Path

from console.demo.cluster import demo_cluster
from console.preferences import Preferences
from tests.support.console import open_console
from tests.support.picture import save_png

FOLDER = Path(__file__).parents[1] / "screenshots"
SIZE = (150, 42)


async def pick(console, name):
    """Puts the cursor on a job by its name."""
    await console.see(name)
    await console.click(f" {name} ")


async def gather_history(home, seconds):
    """Gives the graphs something to show, a suspended span included."""
    async with open_console(home, SIZE) as console:
        await asyncio.sleep(seconds * 0.45)
        await pick(console, "render")
        await console.press("s")
        await asyncio.sleep(seconds * 0.15)
        await console.press("r")
        await asyncio.sleep(seconds * 0.4)


async def take_all(home, folder):
    async def shoot(console, name, *wanted):
        await console.see(*wanted, without=["Loading…"])
        await asyncio.sleep(1.5)
        for private in (str(FOLDER.parent), sys.prefix, os.environ["HOME"]):
            assert private not in console.screen(), f"{name} would show {private}"
        save_png(console.strips(), folder / f"{name}.png")
        print(folder / f"{name}.png")

    async with open_console(home, SIZE) as console:
        await pick(console, "render")
        await shoot(console, "overview", "peak")
        await console.press("enter")
        await shoot(console, "job", "peak")
        await console.press("2")
        await pick(console, "solver")
        await console.press("space", "space", "x")
        await shoot(console, "confirm", "Kill 2 jobs?")
        await console.press("n", "escape", ":")
        await shoot(console, "palette", "Actions")
        await console.press("escape", "3")
        await console.see("n4")
        await console.press("enter")
        await shoot(console, "node", "Node n1", "peak")
    async with open_console(home, (80, 24)) as console:
        await pick(console, "training")
        await shoot(console, "small", "peak")
    async with open_console(home, (250, 70)) as console:
        await pick(console, "training")
        await shoot(console, "large", "peak")
    async with open_console(home, SIZE, Preferences(theme="light")) as console:
        await console.press("2", "a")
        await pick(console, "climate")
        await console.press("p")
        await shoot(console, "light", "━ n3")
    async with open_console(home, SIZE) as console:
        await console.press("3")
        await console.click("n4 ")
        await console.press("enter")
        await console.see("Node n4")
        await console.press("H", "y")
        await shoot(console, "healing", "1 done")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=115, help="how much history to gather first")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    if not shutil.which("rsvg-convert"):
        sys.exit("the screenshots need the packages librsvg2-bin and fonts-dejavu-core")
    os.environ.pop("NO_COLOR", None)
    options.folder.mkdir(exist_ok=True)
    with demo_cluster() as home:
        os.environ["HOME"] = str(home.path)  # so that the jobs' folder reads ~/work
        asyncio.run(gather_history(home, options.seconds))
        asyncio.run(take_all(home, options.folder))


if __name__ == "__main__":
    main()
