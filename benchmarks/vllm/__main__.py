"""vLLM with and without cumoe: first their log-probabilities, then their tokens a second."""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, geometric_mean, median

import torch

from . import engine, model
from .engine import CASES, Scores, Setup
from .pool import Memory, Process

TIMED = "bf16", "fp8"
REFERENCE = Setup("bf16", "stock", "eager")
"""The engine that also stands for the 4-bit models, dequantized."""

AGREEMENT = 1.25
"""Both differences are means of noise, so cumoe's may be this many times that of vLLM's modes."""

STARTED = time.monotonic()


def say(line: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {line}", flush=True)


def comparisons(schemes: list[str]) -> Iterator[tuple[str, Setup, Setup]]:
    """The scheme of the weights, an engine, and the one that it should agree with."""
    for scheme in schemes:
        if scheme in TIMED:
            stock = Setup(scheme, "stock", "default")
            yield scheme, stock._replace(mode="eager"), stock
            yield scheme, stock._replace(kernels="cumoe"), stock
        else:
            yield scheme, Setup(scheme, "cumoe", "eager"), REFERENCE


def score(process: Process, schemes: list[str]) -> dict[str, Scores]:
    """Start an engine. Returns its log-probabilities, by the scheme of the weights that it held."""
    kernels = process.start()
    say(f"{process.setup} is up, on {kernels}")
    scores = {process.setup.scheme: process(engine.log_probabilities)}
    for scheme in set(schemes) - set(TIMED) if process.setup == REFERENCE else ():
        scores[scheme] = process(engine.log_probabilities, scheme)
    return scores


def score_and_stop(process: Process, schemes: list[str], memory: Memory) -> dict[str, Scores]:
    with memory.taking(process.size):
        try:
            return score(process, schemes)
        finally:
            process.stop()


def differences(label: str, first: Scores, second: Scores) -> list[float]:
    """The mean in each phase, over the tokens that have the same history in both engines."""
    means, cells = [], []
    for phase, own in first.items():
        gaps = [abs(own[key] - second[phase][key]) for key in own.keys() & second[phase].keys()]
        means.append(fmean(gaps or [float("nan")]))
        cells.append(f"{means[-1]:.4f} in {phase} ({len(gaps)} tokens)")
    say(f"{label}: {', '.join(cells)}")
    return means


def check_agreement(schemes: list[str], setups: dict[Future[dict[str, Scores]], Setup]) -> bool:
    """Prints each difference as soon as both of its engines have answered."""
    waiting, done, noise, ours = list(comparisons(schemes)), {}, {}, {}
    for future in as_completed(setups):
        if error := future.exception():
            say(f"{setups[future]} FAILED: {error!r}")
            continue
        done[setups[future]] = future.result()
        for scheme, own, other in [row for row in waiting if {*row[1:]} <= done.keys()]:
            waiting.remove((scheme, own, other))
            label = f"{own} differs from {other if scheme in TIMED else 'its dequantized model'}"
            means = differences(label, done[own][scheme], done[other][scheme])
            (ours if own.kernels == "cumoe" else noise)[scheme] = means
            if scheme not in TIMED:
                differences("  and from other weights", done[own][scheme], done[other]["bf16"])
    return not waiting and all(
        mean <= AGREEMENT * floor
        for scheme, means in ours.items()
        for mean, floor in zip(means, noise[scheme if scheme in TIMED else "bf16"], strict=True)
    )


def compare_speed(pair: list[Process], repeats: int) -> Iterator[float]:
    """The two take turns, so that one runs at a time. The first turns warm them up."""
    for name, case in CASES.items():
        turns = [[own(engine.tokens_per_second, case) for own in pair] for _ in range(repeats + 1)]
        stock, ours = zip(*turns[1:], strict=True)
        ratio = median(ours) / median(stock)
        cells = (f"{median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in (stock, ours))
        say(f"| {pair[0].setup.scheme} | {name} | {' | '.join(cells)} | {ratio:.2f} |")
        yield ratio


def run(processes: dict[Setup, Process], schemes: list[str], repeats: int, free: int) -> bool:
    """The timed engines stay. The others come and go beside them, or before if there is no room."""
    timed = [own for own in processes.values() if own.setup.mode == "default"]
    others = [own for own in processes.values() if own not in timed]
    spare = free - sum(own.size for own in timed)
    if spare < 0:
        sys.exit("the timed engines do not fit this GPU; name one of bf16 and fp8 in --schemes")
    has_room = spare >= max(own.size for own in others)
    memory = Memory(spare if has_room else free)
    with ThreadPoolExecutor(len(processes)) as pool:
        setups = {pool.submit(score_and_stop, own, schemes, memory): own.setup for own in others}
        if not has_room:
            wait(setups)
        setups |= {pool.submit(score, own, schemes): own.setup for own in timed}
        agrees = check_agreement(schemes, setups)
    say(f"The log-probabilities {'agree' if agrees else 'DO NOT AGREE'}")

    say("| Scheme | Case | vLLM, tokens a second | With cumoe | Ratio |")
    running = {setup for future, setup in setups.items() if not future.exception()}
    ratios: list[float] = []
    for scheme in TIMED:
        pair = [Setup(scheme, kernels, "default") for kernels in ("stock", "cumoe")]
        if running.issuperset(pair):
            ratios += compare_speed([processes[setup] for setup in pair], repeats)
    if ratios:
        say(f"Geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.vllm", description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--schemes", nargs="+", choices=model.BITS, default=list(model.BITS))
    parser.add_argument("--repeats", type=int, default=5, help="how often each case is timed")
    parser.add_argument("--logs", type=Path, default=Path("build/vllm"), help="a folder for them")
    options = parser.parse_args()
    if "bf16" not in options.schemes and set(options.schemes) - set(TIMED):
        parser.error("the 4-bit schemes are judged by bf16's engines, so name bf16 too")
    options.logs.mkdir(parents=True, exist_ok=True)
    setups = dict.fromkeys(setup for _, *pair in comparisons(options.schemes) for setup in pair)
    with ExitStack() as stack:
        processes = {setup: Process(setup, options.layers, options.logs) for setup in setups}
        for process in processes.values():
            stack.callback(process.stop)
        say(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.layers} layers")
        free, _ = torch.cuda.mem_get_info()
        return int(not run(processes, options.schemes, options.repeats, free))


if __name__ == "__main__":
    sys.exit(main())
