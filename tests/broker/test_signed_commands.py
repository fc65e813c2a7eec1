"""With keys, a worker obeys only signed commands, once each, and its callers believe only signed replies."""

import pytest
from msgspec.structs import replace

from chervil import Chervil
from chervil.app.mailbox import StoreMailbox
from chervil.app.signed_commands import CommandGuard, SignedCommand
from chervil.broker import broker_of
from chervil.broker.protocol.control import Command
from chervil.exceptions import SignatureInvalid
from tests.broker.test_control import ASKED, answer, fleet_on  # noqa: F401
from tests.support.waiting import wait_until

KEY, OTHER_KEY = "k" * 32, "o" * 32
TO_IT = {"destination": ["w@here"], **ASKED}


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres", "redis-broker", "amqp"])
def test_only_a_signed_command_is_obeyed_and_only_once(fleet_on, kind):  # noqa: F811
    fleet = fleet_on(kind, signing_keys=KEY)
    app = fleet.producer().app
    earlier = SignedCommand(app, Command("shutdown")).command
    worker = fleet.worker("-n", "w@here", "-c", 1)

    for keys, reason in ((None, "not signed"), (OTHER_KEY, "signature is wrong")):
        control = fleet.producer(signing_keys=keys).app.control
        assert reason in answer(control.shutdown(**TO_IT))["error"]
        assert reason in answer(control.broadcast("conf", **TO_IT))["error"]

    mailbox = (broker := broker_of(app.client)) and broker.mailbox
    grow = SignedCommand(app, Command("pool_grow")).command
    for command in (earlier, grow, replace(grow, method="shutdown")):
        mailbox.tell(command) if mailbox else StoreMailbox(app.client.store, keep=20).tell(command)
    worker.wait_for_log("before this worker started").wait_for_log("received before")
    wait_until(lambda: len(answer(app.control.broadcast("stats", **TO_IT))["pool"]["processes"]) == 2)

    assert answer(app.control.shutdown(**TO_IT)) == {"ok": "shutting down"}
    assert worker.wait() == 0


def test_the_command_line_signs_with_the_apps_keys(fleet_on):  # noqa: F811
    fleet = fleet_on("sqlite", signing_keys=KEY, encryption_keys=OTHER_KEY)
    fleet.worker("-c", 1)
    code, said = fleet.command("inspect", "conf", "-t", 20)
    assert (code, fleet.queue in said) == (0, True)
    code, said = fleet.command("status", "-t", 20, signing_keys=None, encryption_keys=None)
    assert (code, "name that app with -A" in said) == (1, True)


def test_a_new_worker_learns_of_revokes_from_one_with_the_same_keys(fleet_on):  # noqa: F811
    fleet = fleet_on("redis-broker", signing_keys=KEY)
    control = fleet.producer().app.control
    fleet.worker("-n", "first@here", "-c", 1)
    control.revoke("some-id", **ASKED)
    fleet.worker("-n", "w@here", "-c", 1)
    wait_until(lambda: answer(control.broadcast("revoked", **TO_IT)) == ["some-id"])


def test_a_reply_counts_only_for_its_own_command_and_worker(sqlite_url):
    with Chervil(store=sqlite_url, signing_keys=KEY) as app:
        guard = CommandGuard(app)
        ping, other = SignedCommand(app, Command("ping")), SignedCommand(app, Command("ping"))
        reply = guard.reply("w", "pong", guard.admit(ping.command)[1])
        assert ping.open(reply) == {"w": "pong"}
        for opened in (other.open(reply), ping.open({"x": reply["w"]}), ping.open({"w": "pong"})):
            assert "error" in answer([opened])


def test_settings_are_shown_only_encrypted(sqlite_url):
    with Chervil(store=sqlite_url, encryption_keys=KEY) as app, Chervil(store=sqlite_url) as keyless:
        guard, asked = CommandGuard(app), SignedCommand(app, Command("conf"))
        with pytest.raises(SignatureInvalid, match="encryption_keys"):
            guard.admit(Command("conf"))
        reply = guard.reply("w", {"timezone": "UTC"}, guard.admit(asked.command)[1])
        assert asked.open(reply) == {"w": {"timezone": "UTC"}}
        assert "is encrypted" in SignedCommand(keyless, Command("conf")).open(reply)["w"]["error"]


def test_with_verification_off_an_unsigned_command_is_obeyed(sqlite_url):
    with Chervil(store=sqlite_url, signing_keys=KEY, verify_signatures=False) as app:
        assert CommandGuard(app).admit(Command("ping"))[0].method == "ping"
