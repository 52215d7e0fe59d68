"""Tokens per second with and without drafting, on tasks that repeat much, little and nothing.

Each reply is the first of a newly loaded model, so it pays for any plan not built at load.
"""

import argparse
import statistics
import time
from typing import NamedTuple

from opdock_llm import Drafting, Model

PASSAGE = (
    "The harbour town of Velden grew up around a single stone pier, built in the winter of 1742 by "
    "fishermen who had lost their boats to a storm. For a century it traded salted herring for "
    "timber and rope. When the railway came, the merchants moved their warehouses inland, and the "
    "old quays were left to painters, who liked the light and the low rents. Today a ferry leaves "
    "twice a day for the islands, where seals rest on the sandbanks. Visitors can climb the "
    "lighthouse, walk the dunes as far as the wreck of a Danish schooner, or eat smoked eel in the "
    "market hall. Every August the town council hires a brass band, and children race small wooden "
    "boats across the basin while their grandparents argue about the weather."
)
TASKS = {
    "repeats its input": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "repeats some of its own phrases": "Describe the history of the Roman Empire.",
    "repeats nothing": "Write a short story about a lighthouse keeper.",
}


class Reply(NamedTuple):
    tokens: list[int]
    rate: float
    drafted: int
    accepted: int


def reply(args: argparse.Namespace, prompt: str, drafting: Drafting | None) -> Reply:
    """A greedy one, timed from its first token to its last."""
    with Model.load(args.model, args.device, threads=args.threads, drafting=drafting) as model:
        times: list[float] = []
        request = model.engine.submit(
            model.encode_chat([{"role": "user", "content": prompt}]),
            max_tokens=args.tokens,
            stop_ids=model.tokenizer.end_ids,
            listener=lambda _: times.append(time.perf_counter()),
        )
        tokens = list(request)
    rate = (len(times) - 1) / (times[-1] - times[0])
    return Reply(tokens, rate, request.drafted, request.accepted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--drafter", help="a draft model or an assistant; by default, n-grams")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    drafting = Drafting(model=args.drafter, ngram=not args.drafter)
    print("| Task | Tokens | Plain | Drafted | Speedup | Kept of drafted | Same reply |")
    print("|---|---|---|---|---|---|---|")
    for task, prompt in TASKS.items():
        # In pairs, so that a slow spell of the machine falls on both.
        pairs = [[reply(args, prompt, x) for x in (None, drafting)] for _ in range(args.rounds)]
        rates = [statistics.median(x.rate for x in side) for side in zip(*pairs, strict=True)]
        speedup = statistics.median(drafted.rate / plain.rate for plain, drafted in pairs)
        same, last = all(a.tokens == b.tokens for a, b in pairs), pairs[-1][1]
        print(
            f"| {task} | {len(last.tokens)} | {rates[0]:.1f} | {rates[1]:.1f} | {speedup:.2f} "
            f"| {last.accepted} of {last.drafted} | {'yes' if same else 'NO'} |"
        )


if __name__ == "__main__":
    main()
