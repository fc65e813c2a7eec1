"""A pipeline that embeds passages in batches, then streams an answer that draws on them, a word at a time."""

import asyncio
import math
from collections import Counter

from chervil import AsyncWorker, Chervil
from chervil.queues import AsyncHeldJob, HeldJob

app = Chervil("inference", store="sqlite:///:memory:")
embeddings, answers = app.async_queue("embeddings"), app.async_queue("answers")

PASSAGES = [
    "Chervil tastes faintly of aniseed",
    "Basil needs warmth and sun",
    "Mint spreads through its roots",
    "Thyme likes dry soil",
    "Parsley is slow to sprout",
    "Dill draws hoverflies",
]


def vector(text: str) -> dict[str, float]:
    counts = Counter(text.lower().split())
    return {word: count / math.hypot(*counts.values()) for word, count in counts.items()}


def embed(jobs: list[HeldJob]) -> list[dict[str, float]]:
    """Stands in for a model, which costs about as much for a batch as for one input."""
    print(f"embedding a batch of {len(jobs)}")
    return [vector(job.data) for job in jobs]


async def answer(job: AsyncHeldJob) -> str:
    question = vector(job.data)
    best = max(
        await job.children(),
        key=lambda child: sum(weight * question.get(word, 0) for word, weight in child.result.items()),
    )
    for word in best.data.split():
        await job.emit(word)
    return best.id


async def main() -> None:
    children = [{"name": "embed", "data": passage, "queue": embeddings.name} for passage in PASSAGES]
    job = await answers.add_flow("answer", "what tastes of aniseed", children=children)
    async with AsyncWorker(embeddings, embed, batch_size=4), AsyncWorker(answers, answer):
        async for chunk in job.stream(timeout=30):
            print(chunk.data, end=" ", flush=True)
    print()


if __name__ == "__main__":
    with app:
        asyncio.run(main())
