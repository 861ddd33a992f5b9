"""Real mail and web servers on loopback, which keep what they are sent."""

import asyncio
import email
import email.policy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.smtp import SMTP


@contextmanager
def mail_server(**options):
    inbox = SimpleNamespace(messages=[])

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            inbox.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    loop = asyncio.new_event_loop()
    listening = loop.create_server(
        lambda: SMTP(Handler(), hostname="inbox", loop=loop, **options), "127.0.0.1", 0
    )
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(listening, loop).result()
    inbox.port = server.sockets[0].getsockname()[1]
    try:
        yield inbox
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()


@contextmanager
def web_server():
    """Answers with `status`; only what it accepts is in `messages`."""
    inbox = SimpleNamespace(messages=[], status=200, refused=0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), inbox.status
            if status == 200:
                inbox.messages.append(body)
            else:
                inbox.refused += 1
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        inbox.url = f"http://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield inbox
        finally:
            server.shutdown()
