"""Side-by-side timing, and Markdown tables of the results."""

import statistics
import time

import torch

ROUNDS, ROUND_SECONDS = 9, 0.04


def compare(*calls, cuda=False, rounds=ROUNDS):
    """Each call's median time in microseconds, over rounds in which the calls take turns.

    On the CPU this is processor time, so that another program's share of the core is left out.
    """

    def clock():
        if not cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def timed(call, repeats):
        start = clock()
        for _ in range(repeats):
            call()
        return (clock() - start) / repeats

    for call in calls:
        timed(call, 2)
    repeats = [max(1, round(ROUND_SECONDS / timed(call, 2))) for call in calls]
    turns = [[timed(*pair) for pair in zip(calls, repeats, strict=True)] for _ in range(rounds)]
    return [1e6 * statistics.median(times) for times in zip(*turns, strict=True)]


def heading(title, *columns):
    print(f"\n### {title}\n")
    line(*columns)
    print("|" + "---|" * len(columns))


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def against(theirs, ours):
    return f"{ours:,.0f} / {theirs:,.0f} = **{theirs / ours:.2f}x**"
