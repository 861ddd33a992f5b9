import asyncio
import os
import pwd
import ssl
import subprocess
from contextlib import asynccontextmanager

import pytest
from aiosmtpd.smtp import AuthResult

from backend.config.health import Notify
from backend.config.schema import Config, Settings
from backend.model.addresses import check_address
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.events import Notice
from backend.server.channels import channels, compose
from backend.server.notifications import Notifier
from backend.store.outbox import Outbox
from tests.support.inboxes import mail_server, web_server
from tests.support.ledgers import running_ledger
from tests.support.waiting import eventually

USER, ADMIN = Caller(1000, 1000, "user", False), Caller(0, 0, "root", True)


@asynccontextmanager
async def notifying(ledger, **keys):
    notify = Notify(gather=0.05, retry=0.1, smtp_host="127.0.0.1", **keys)
    task = asyncio.create_task(Notifier(Settings(Config(notify=notify)), ledger).run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def emptied(database):
    async def empty():
        return not await Outbox(database).recipients()

    await eventually(empty)


async def test_a_burst_stored_while_nobody_listened_is_one_message_a_channel(database, tmp_path):
    def burst(change):
        for number in range(1, 1001):
            change.notify("Suspected nodes", "x <b>\x1b[2J $(id)", nodes=[f"n{number:04}"])

    with mail_server() as mail, web_server() as web:
        keys = {"mail": ("ops@example.org",), "smtp_port": mail.port, "webhook": web.url}
        command = f'(echo "$CORRAL_NODES"; cat) >> {tmp_path}/told'
        async with running_ledger(database) as ledger:
            await ledger.commit(burst)
            async with notifying(ledger, command=command, **keys):
                await emptied(database)
    body = "Suspected nodes: n[0001-1000]\n  n[0001-1000]: x <b>\\x1b[2J $(id)\n"
    (letter,), (post,) = mail.messages, web.messages
    assert (letter["To"], letter["Subject"]) == ("ops@example.org", "[corral] Suspected nodes: n[0001-1000]")
    assert letter.get_content().replace("\r", "") == post["body"] == body
    assert "<" not in post["text"] and post["nodes"] == "n[0001-1000]"
    assert (tmp_path / "told").read_text() == "n[0001-1000]\n" + body


async def test_a_failing_channel_is_retried_across_a_restart_and_repeats_no_other(database):
    with mail_server() as mail, web_server() as web:
        keys = {"mail": ("ops@example.org",), "smtp_port": mail.port, "webhook": web.url}
        web.status = 503
        async with running_ledger(database) as ledger:
            events = []
            ledger.listen(lambda change: events.extend(change.events))
            async with notifying(ledger, **keys):
                await ledger.commit(lambda change: change.notify("Queues stopped", "why"))
                await eventually(lambda: web.refused >= 2)
            web.status = 200
            async with notifying(ledger, **keys):
                await emptied(database)
    assert len(mail.messages) == len(web.messages) == 1
    (event,) = events
    assert event.type == "NOTIFICATION_FAILED" and "503" in event.message and "secret" not in event.message


@pytest.mark.parametrize("keys", [{}, {"command": "exit 1", "give_up_after": 0.0}])
async def test_the_outbox_does_not_grow_for_ever(database, keys):
    async with running_ledger(database) as ledger, notifying(ledger, **keys):
        await ledger.commit(lambda change: change.notify("Queues stopped", "why"))
        await emptied(database)


@pytest.mark.filterwarnings("ignore:Session.login_data")
def test_a_password_goes_only_to_a_verified_server(tmp_path, monkeypatch):
    key, certificate, password = (tmp_path / name for name in ("key", "certificate", "password"))
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=inbox -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    password.write_text("secret\n")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    def authenticator(server, session, envelope, mechanism, login):
        return AuthResult(success=tuple(login) == (b"corral", b"secret"), handled=False)

    with mail_server(tls_context=context, authenticator=authenticator, auth_required=True) as mail:
        login = {"smtp_security": "starttls", "smtp_user": "corral", "smtp_password_file": str(password)}
        config = Notify(smtp_host="127.0.0.1", smtp_port=mail.port, **login)
        send = channels(config, "mail:me@example.org", 1000)["mail"]
        message = compose([Notice(time=0, recipient="", subject="s", text="t")])
        with pytest.raises(ssl.SSLCertVerificationError):
            send(message)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        send(message)
    assert len(mail.messages) == 1


def test_a_subject_cannot_add_a_header():
    notice = Notice(time=0, recipient="", subject="é\r\nBcc: x@example.org =?utf-8?q?=0A?=", text="t")
    with mail_server() as mail:
        config = Notify(smtp_host="127.0.0.1", smtp_port=mail.port)
        channels(config, "mail:me@example.org", 1000)["mail"](compose([notice]))
    assert mail.messages[0]["Bcc"] is None and "é\\r\\nBcc" in mail.messages[0]["Subject"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_an_owners_command_has_the_owners_rights_and_none_of_the_servers_secrets(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "secret")
    uid, message = (
        pwd.getpwnam("daemon").pw_uid,
        compose([Notice(time=0, recipient="", subject="s", text="t")]),
    )
    test = f'exec:test "$(id -u) $PGPASSWORD" = "{uid} "'
    channels(Notify(), test, uid)["command"](message)
    with pytest.raises(CorralError, match="exit status 1"):
        channels(Notify(), test, 0)["command"](message)


def test_users_may_give_mail_addresses_only():
    assert check_address(" Me@example.org\n", USER) == check_address("MAIL: Me@example.org", USER)
    for text in ("exec:true", "https://example.org/hook"):
        assert check_address(text, ADMIN) == text
        with pytest.raises(CorralError, match="only an admin"):
            check_address(text, USER)
    for text in (
        "",
        "admins",
        "a@b\nBcc: c@d",
        "a@b,c@d",
        "mail:|sh",
        "file:///x",
        "http://",
        "a@" + "b" * 2000,
    ):
        with pytest.raises(UsageError):
            check_address(text, ADMIN)


@pytest.mark.parametrize("turns", range(3))
async def test_it_stops_when_told_to_just_as_a_notice_comes(database, turns):
    async with running_ledger(database) as ledger:
        task = asyncio.create_task(Notifier(Settings(Config(notify=Notify(gather=0.05))), ledger).run())
        await asyncio.wait([task], timeout=0.3)  # time to fall asleep
        await ledger.commit(lambda change: change.notify("Queues stopped", "why"))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await eventually(task.done, "the notifier to stop")
