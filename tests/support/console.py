"""The console without a terminal: real key events in, the composed screen out."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

from textual import events

from backend.api.aclient import AsyncClient
from console.app import Console
from console.link import Link
from console.preferences import Preferences
from tests.support.waiting import PATIENCE, eventually


class Driver:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    def alive(self):
        return self.app.return_code is None

    async def settle(self):
        """Returns once the app has handled the events posted so far."""
        handled = asyncio.Event()
        self.app.call_later(handled.set)
        while not handled.is_set() and self.alive():
            await asyncio.sleep(0.001)

    async def press(self, *keys):
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self.settle()

    async def type(self, text):
        await self.press(*("space" if character == " " else character for character in text))

    async def click(self, text, times=1):
        """Clicks where the screen shows a text."""
        await self.see(text)
        y, line = next((y, line) for y, line in enumerate(self.screen().split("\n")) if text in line)
        await self.pilot.click(offset=(line.index(text), y), times=times)

    async def see_selection(self):
        await eventually(lambda: self.app.view.current.selected is not None)

    def strips(self):
        return self.app.screen._compositor.render_strips()

    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips())

    async def see(self, *wanted, without=(), timeout=PATIENCE):
        """Waits until the screen shows each text, or matches each pattern, and returns it."""

        def shows(screen, text):
            return text in screen if isinstance(text, str) else text.search(screen)

        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            screen = self.screen()
            if all(shows(screen, text) for text in wanted) and not any(
                shows(screen, text) for text in without
            ):
                return screen
            late = asyncio.get_running_loop().time() > deadline or not self.alive()
            assert not late, f"the screen never showed {wanted} without {without}:\n{screen}"
            await asyncio.sleep(0.02)


@asynccontextmanager
async def open_console(server, size=(120, 40), preferences=None, **options):
    """`server` is a home, or a coroutine function that connects."""
    link = await Link.open(server if callable(server) else partial(AsyncClient.connect, server))
    try:
        app = Console(link, preferences or Preferences(), **options)
        async with app.run_test(size=size) as pilot:
            yield Driver(app, pilot)
    finally:
        await link.close()
