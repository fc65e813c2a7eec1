"""Sends e-mail through a server that is sometimes busy, then mends a dead letter and sends it again."""

from chervil import Chervil, Worker
from chervil.exceptions import Reject
from chervil.queues import HeldJob

app = Chervil("emails", store="sqlite:///:memory:")
emails = app.queue("emails")


def send(job: HeldJob) -> str:
    address = job.data["to"]
    if "@" not in address:
        raise Reject(f"{address!r} is no address")  # another attempt would not help
    if address.endswith("@busy.example") and job.attempts < 3:
        raise ConnectionError("the server is busy")
    return f"sent to {address} on attempt {job.attempts}"


def main() -> None:
    with Worker(emails, send, concurrency=4):
        typo = emails.add("welcome", {"to": "cleo.example.com"})
        for address in ("ada@example.com", "ben@busy.example"):
            job = emails.add("welcome", {"to": address}, max_attempts=5, backoff=0.1, unique_key=address)
            print(job.finished(timeout=30))

        for event in typo.events(timeout=30):
            print(f"{event.kind}: {event.data.reason}")
        for letter in emails.dead_letters():
            mended = emails.add(letter.name, {"to": letter.data["to"].replace(".", "@", 1)})
            letter.delete()
            print(mended.finished(timeout=30))


if __name__ == "__main__":
    with app:
        main()
