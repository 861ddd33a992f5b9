"""A burst of notices as one message, and the ways to send it."""

import json
import os
import pwd
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
lazy import base64
lazy import http.client
lazy import smtplib
lazy import ssl
lazy import urllib.parse
lazy import urllib.request
lazy from email.message import EmailMessage
lazy from email.utils import formatdate, make_msgid

from msgspec import Struct

from backend.agent.commands import run_command
from backend.config.health import Notify
from backend.model.addresses import parse_address
from backend.model.errors import CorralError
from backend.model.events import ADMINS, Notice
from backend.model.nodesets import fold
from backend.model.text import printable

TIMEOUT = 30
MOST_LINES = 100
MAX_SUBJECT = 200


class Message(Struct, frozen=True):
    subject: str
    body: str
    nodes: str
    jobs: list[str]
    time: float


Send = Callable[[Message], None]  # blocks; raises OSError, ValueError or CorralError


def compose(notices: Sequence[Notice]) -> Message:
    """Notices that say the same of different nodes become one line."""
    topics: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for notice in notices:
        topics[notice.subject][notice.text] += notice.nodes
    titles, parts = [], []
    for subject, texts in topics.items():
        nodes = fold(node for names in texts.values() for node in names)
        titles.append(printable(f"{subject}: {nodes}" if nodes else subject))
        lines = [_line(text, fold(names)) for text, names in list(texts.items())[:MOST_LINES]]
        if len(texts) > MOST_LINES:
            lines.append(f"  and {len(texts) - MOST_LINES:,} more; see `corral events`")
        parts.append("\n".join([titles[-1], *lines]))
    return Message(
        subject=f"[corral] {'; '.join(titles)}"[:MAX_SUBJECT],
        body="\n\n".join(parts) + "\n",
        nodes=fold(node for notice in notices for node in notice.nodes),
        jobs=list(dict.fromkeys(notice.job for notice in notices if notice.job)),
        time=notices[0].time,
    )


def _line(text: str, nodes: str) -> str:
    text = text if not nodes or text.startswith(f"{nodes}: ") else f"{nodes}: {text}"
    return "  " + "\n    ".join(map(printable, text.split("\n")))


def channels(config: Notify, recipient: str, uid: int | None) -> dict[str, Send]:
    if recipient != ADMINS:
        address = parse_address(recipient)
        by_kind: dict[str, Send] = {
            "mail": partial(_mail, config, address.target),
            "webhook": partial(_post, address.target),
            "command": partial(_run_for_owner, address.target, uid),
        }
        return {address.kind: by_kind[address.kind]}
    found: dict[str, Send] = {f"mail to {to}": partial(_mail, config, to) for to in config.mail}
    if config.webhook:
        found["webhook"] = partial(_post, config.webhook)
    if config.command:
        found["command"] = partial(_run, config.command)
    return found


def _mail(config: Notify, to: str, message: Message) -> None:
    host = socket.gethostname()
    mail = EmailMessage()
    mail["From"] = config.sender or f"corral@{host}"
    mail["To"] = to
    mail["Subject"] = message.subject.replace("=?", "= ?")  # which would start an encoded word
    mail["Date"] = formatdate(message.time, localtime=True)
    mail["Message-ID"] = make_msgid(domain=host)
    mail["Auto-Submitted"] = "auto-generated"
    mail.set_content(message.body, cte="quoted-printable")
    connect: Callable[..., smtplib.SMTP] = smtplib.SMTP
    if config.smtp_security == "tls":
        connect = partial(smtplib.SMTP_SSL, context=ssl.create_default_context())
    with connect(config.smtp_host, config.smtp_port, local_hostname=host, timeout=TIMEOUT) as server:
        if config.smtp_security == "starttls":
            server.starttls(context=ssl.create_default_context())
        if config.smtp_user and config.smtp_password_file:
            password = Path(os.path.expanduser(config.smtp_password_file)).read_text().strip()
            server.login(config.smtp_user, password)
        server.send_message(mail)


def _post(url: str, message: Message) -> None:
    class NoRedirect(urllib.request.HTTPRedirectHandler):
        """A redirected POST would lose its body, and still seem to succeed."""

        def redirect_request(self, *_: Any, **__: Any) -> None:
            return None

    fields = {
        "text": message.body.translate({ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}),  # for chats
        "subject": message.subject,
        "body": message.body,
        "nodes": message.nodes,
        "jobs": message.jobs,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(message.time)),
    }
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "corral"}
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
    request = urllib.request.Request(
        parts._replace(netloc=host).geturl(), json.dumps(fields).encode(), headers
    )
    try:
        urllib.request.build_opener(NoRedirect).open(request, timeout=TIMEOUT).close()
    except http.client.HTTPException as error:
        raise CorralError(f"the answer was not HTTP ({type(error).__name__})") from None


def _run(command: str | list[str], message: Message, **popen: Any) -> None:
    finished = run_command(
        command, TIMEOUT, stdin=message.body.encode(), environment=_about(message), **popen
    )
    if finished.exit_status != 0:
        raise CorralError(f"exit status {finished.exit_status}" if finished.exit_status else "it timed out")


def _about(message: Message) -> dict[str, str]:
    return {
        "CORRAL_SUBJECT": message.subject,
        "CORRAL_NODES": message.nodes[:100_000],
        "CORRAL_JOBS": " ".join(message.jobs)[:100_000],
    }


def _run_for_owner(command: str, uid: int | None, message: Message) -> None:
    """As the job's owner, and without the server's environment."""
    try:
        owner = pwd.getpwuid(-1 if uid is None else uid)
    except KeyError:
        raise CorralError("the job's owner has no account on the server") from None
    rights: dict[str, Any] = {}
    if owner.pw_uid != os.geteuid():
        groups = os.getgrouplist(owner.pw_name, owner.pw_gid)
        rights = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": groups}
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": owner.pw_dir, "USER": owner.pw_name}
    settings = [f"{name}={value}" for name, value in (variables | _about(message)).items()]
    _run(["/usr/bin/env", "-i", *settings, "/bin/sh", "-c", command], message, cwd="/", **rights)
