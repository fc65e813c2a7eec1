"""An app's broker and result backend, with the formats in which it writes to them."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from chervil.broker.control import BrokerMailbox, EventChannel
from chervil.broker.dead_letters import is_dead_letter, salvage_dead_letter
from chervil.broker.protocol import Policy, ResultFormat, TaskFormat
from chervil.broker.protocol.control import Clock
from chervil.broker.results import BackendConfig, Chords, EncodedResult, ResultBackend, open_backend
from chervil.broker.routing import Topology
from chervil.broker.transports import OutgoingMessage, QueueFull, Refusals, open_transport
from chervil.client.batcher import note_failure
from chervil.client.settings import Settings
from chervil.exceptions import ImproperlyConfigured, ResultRefused, StoreError
from chervil.store.common import batches, without_effect


class Broker:
    """Makes no connection until it is used."""

    def __init__(self, conf: Settings) -> None:
        self.conf = conf
        keys = conf.signing_keys, conf.verify_signatures, conf.encryption_keys
        self.tasks = TaskFormat(
            Policy(conf.accept_content, conf.max_payload_bytes), conf.task_protocol, *keys
        )
        results = result_format(conf)
        self.topology = Topology(conf)
        self.transport = open_transport(conf, self.topology)
        self.backend = open_backend(
            BackendConfig(_backend_url(conf), conf, results, self.transport, self.topology)
        )
        self._bus = bus = self.transport.open_bus()
        self.clock = Clock()
        self.mailbox = BrokerMailbox(conf, bus, self.clock) if bus else None
        self.events = EventChannel(conf, bus, self.clock) if bus else None
        self._accepts_risks = conf.store_accept_risks
        self._says_sent = conf.task_send_sent_event

    @property
    def readable_backend(self) -> ResultBackend | None:
        """Not `rpc://`, which a worker cannot read."""
        return self.backend if self.backend and self.backend.chords is not Chords.REFUSED else None

    def backend_for(self, purpose: str) -> ResultBackend:
        if self.backend is None:
            raise ImproperlyConfigured(
                f"{purpose} needs somewhere to keep results. Pass backend=, or store=."
            )
        return self.backend

    def send(self, messages: Sequence[OutgoingMessage]) -> None:
        """Returns once the broker has them all, and raises for the first that it refuses."""
        if not self._accepts_risks and (risk := self.transport.loss_risk()):
            raise without_effect(StoreError(f"{risk} To send anyway, set store_accept_risks."))
        start = 0
        for batch in batches(messages, _size) if len(messages) != 1 else (messages,):
            try:
                self._send_batch(batch)
            except BaseException as error:
                note_failure(error, range(start), range(start, start + len(batch)))
                raise
            start += len(batch)

    def _send_batch(self, batch: Sequence[OutgoingMessage]) -> None:
        refused = self.transport.publish(batch)
        if self._says_sent and self.events:
            self.events.send_task_sent(
                [outgoing for index, outgoing in enumerate(batch) if index not in refused]
            )
        for refusal in refused.values():
            note_failure(refusal, (index for index in range(len(batch)) if index not in refused))
            raise refusal

    def write(self, results: Sequence[EncodedResult]) -> dict[str, ResultRefused]:
        """Returns the successes that the backend refused, by id. It has the reason in their place."""
        return self.backend.write_or_explain(results) if results and self.backend else {}

    def forget_failures(self, ids: Sequence[str]) -> None:
        """Before dead letters are replayed, or a wait would end at once with the old failure."""
        if backend := self.backend:
            stored = zip(ids, backend.read(ids), strict=True)
            backend.forget([each for each, data in stored if data and not backend.is_success(each, data)])

    def follow_up(self, messages: Sequence[OutgoingMessage]) -> Refusals:
        """Sends what follows from endings. Returns the refused tasks by position, for the caller to fail.

        Write the results first, or a retry's state could be overwritten by that of the attempt before it.
        """
        refused: Refusals = {}
        start = 0
        for batch in batches(messages, _size):
            for index, refusal in self.transport.publish(batch).items():
                if is_dead_letter(batch[index]):
                    salvage_dead_letter(self, batch[index], refusal)
                elif not (isinstance(refusal, QueueFull) and self._leave_to_wait(batch[index])):
                    refused[start + index] = refusal
            start += len(batch)
        return refused

    def _leave_to_wait(self, outgoing: OutgoingMessage) -> bool:
        """In the broker: to wait for room here would stop the very workers that can make it."""
        route = self.transport.overflow_for(outgoing.route)
        return route is not None and not self.transport.publish([replace(outgoing, route=route)])

    def close(self) -> None:
        if self.backend:
            self.backend.close()
        if self._bus:
            self._bus.close()
        self.transport.close()


def result_format(conf: Settings) -> ResultFormat:
    keys = conf.signing_keys, conf.verify_signatures, conf.encryption_keys
    policy = Policy(conf.result_accept_content or conf.accept_content, conf.max_payload_bytes)
    return ResultFormat(conf.result_serializer, conf.result_compression, policy, *keys)


def _backend_url(conf: Settings) -> str:
    """Older settings name the kind of backend in one place, and its address in another."""
    older = {"database": f"db+{conf.database_url}", "cache": f"cache+{conf.cache_backend}"}
    return older.get(url := str(conf.result_backend or ""), url)


def _size(outgoing: OutgoingMessage) -> int:
    return len(outgoing.envelope)
