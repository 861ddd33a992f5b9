"""The main screens on fixed data. After a wanted change: UPDATE_SNAPSHOTS=1 pytest tests/console."""

import asyncio
import os
from pathlib import Path

import pytest

from console.preferences import Preferences
from tests.console.fixed import FixedServer
from tests.support.console import open_console
from tests.support.waiting import eventually

SNAPSHOTS = Path(__file__).with_name("snapshots")
SMALL, LARGE = (80, 24), (250, 70)
SCREENS = {
    "overview-small": (SMALL, ""),
    "overview-large": (LARGE, "j"),
    "jobs-finished": ((150, 30), "2 a"),
    "jobs-by-user": (SMALL, "2 b"),
    "job-small": (SMALL, "a enter"),
    "job-large": ((160, 50), "j enter"),
    "nodes": (SMALL, "3"),
    "map-by-state": (SMALL, "4"),
    "map-by-memory": (LARGE, "4 v v"),
    "node-small": (SMALL, "3 j j enter"),
    "node-large": ((200, 50), "3 enter"),
    "queues": (SMALL, "5"),
    "confirm": (SMALL, "space space x"),
    "palette": (SMALL, ": s u s"),
    "help": (SMALL, "?"),
}


async def loaded(console):
    await eventually(lambda: console.app.view is console.app.screen)
    await console.see("Jobs", without=["Loading…"])
    await eventually(lambda: getattr(console.app.view.current, "selected", True) is not None)


@pytest.mark.parametrize("name", SCREENS)
async def test_the_screen_looks_as_recorded(name):
    size, keys = SCREENS[name]
    path = SNAPSHOTS / f"{name}.txt"
    async with open_console(FixedServer().connect, size) as console:
        for key in keys.split():
            await loaded(console)
            await console.press(key)
        if os.environ.get("UPDATE_SNAPSHOTS"):
            await asyncio.sleep(1.5)
            path.write_text(console.screen() + "\n", encoding="utf-8")
        await console.see(path.read_text(encoding="utf-8").removesuffix("\n"), timeout=20)


def styles(console):
    return [segment.style for strip in console.strips() for segment in strip if segment.text.strip()]


def luminance(colour):
    channels = [part / 255 for part in colour.get_truecolor()]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("theme", ["dark", "light"])
async def test_all_words_stand_out_from_their_background(theme):
    async with open_console(FixedServer().connect, (160, 40), Preferences(theme=theme)) as console:
        await console.see("peak")
        for segment in (segment for strip in console.strips() for segment in strip):
            if any(map(str.isalnum, segment.text)):
                ink, paper = luminance(segment.style.color), luminance(segment.style.bgcolor)
                assert (paper > 0.5) == (theme == "light")
                assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 3, segment


async def test_no_color_leaves_no_colour_and_a_visible_cursor(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with open_console(FixedServer().connect) as console:
        await console.see("● Running", "‖ Suspended", "○ Waiting", "peak")
        assert not any(style.color or style.bgcolor for style in styles(console))
        reversed_text = [s.text for strip in console.strips() for s in strip if s.style.reverse]
        assert any("climate" in text for text in reversed_text)
        assert not any("training" in text for text in reversed_text)
