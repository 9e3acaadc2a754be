"""vLLM with and without cumoe: first their log-probabilities, then their tokens a second."""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

import torch

from . import engine, model
from .engine import CASES, Scores, Setup
from .pool import Memory, Process

TIMED = "bf16", "fp8"
"""The schemes that the stock engine runs. For the others, its BF16 holds the dequantized model."""

AGREEMENT = 1.25
"""Both differences are means of noise, so cumoe's may be this many times that of vLLM's modes."""

STARTED = time.monotonic()


def say(line: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {line}", flush=True)


class Engines(NamedTuple):
    """Those that judge one scheme, on the same weights. The others are compared with `stock`."""

    stock: Setup
    eager: Setup
    ours: Setup

    @classmethod
    def of(cls, scheme: str) -> "Engines":
        stock = Setup(scheme if scheme in TIMED else "bf16", "stock", "default")
        return cls(stock, stock._replace(mode="eager"), Setup(scheme, "cumoe", "default"))


def score(process: Process, schemes: list[str]) -> dict[str, Scores]:
    """Start an engine. Returns its log-probabilities, by the scheme of the weights that it held."""
    setup, kernels = process.setup, process.start()
    say(f"{setup} is up, on {kernels}")
    scores = {setup.scheme: process(engine.log_probabilities)}
    others = [own for own in schemes if own != setup.scheme and setup in Engines.of(own)]
    for scheme in others:
        process(engine.refill, scheme)
        scores[scheme] = process(engine.log_probabilities)
    if others:
        process(engine.refill, setup.scheme)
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
    say(f"{label} {', '.join(cells)}")
    return means


def agrees(scheme: str, done: dict[Setup, dict[str, Scores]]) -> bool:
    """Whether cumoe is as near to the stock engine as that is to itself in its other mode."""
    engines = Engines.of(scheme)
    stock, eager, ours = (done[setup][scheme] for setup in engines)
    noise = differences(f"{scheme}: vLLM's two modes differ by", eager, stock)
    gaps = differences(f"{scheme}: cumoe differs from vLLM by", ours, stock)
    if scheme not in TIMED:
        differences(f"{scheme}: other weights differ by", ours, done[engines.stock]["bf16"])
    is_near = all(gap <= AGREEMENT * floor for gap, floor in zip(gaps, noise, strict=True))
    say(f"{scheme}: the log-probabilities {'agree' if is_near else 'DO NOT AGREE'}")
    return is_near


def check_agreement(schemes: list[str], setups: dict[Future[dict[str, Scores]], Setup]) -> bool:
    """Judges each scheme as soon as its engines have answered."""
    done, verdicts = {}, dict[str, bool]()
    for future in as_completed(setups):
        if error := future.exception():
            say(f"{setups[future]} FAILED: {error!r}")
            continue
        done[setups[future]] = future.result()
        for scheme in schemes:
            if scheme not in verdicts and done.keys() >= {*Engines.of(scheme)}:
                verdicts[scheme] = agrees(scheme, done)
    return all(verdicts.get(scheme) for scheme in schemes)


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
    timed_engines = [Engines.of(scheme) for scheme in schemes if scheme in TIMED and repeats]
    pairs = [[processes[own.stock], processes[own.ours]] for own in timed_engines]
    timed = [own for pair in pairs for own in pair]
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
        all_agree = check_agreement(schemes, setups)

    running = {setup for future, setup in setups.items() if not future.exception()}
    if pairs := [pair for pair in pairs if all(own.setup in running for own in pair)]:
        say("| Scheme | Case | vLLM, tokens a second | With cumoe | Ratio |")
        ratios = [ratio for pair in pairs for ratio in compare_speed(pair, repeats)]
        say(f"Geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    return all_agree


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.vllm", description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--schemes", nargs="+", choices=model.BITS, default=list(model.BITS))
    parser.add_argument("--repeats", type=int, default=5, help="timings of each case, or 0")
    parser.add_argument("--logs", type=Path, default=Path("build/vllm"), help="a folder for them")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    setups = dict.fromkeys(setup for scheme in options.schemes for setup in Engines.of(scheme))
    with ExitStack() as stack:
        processes = {setup: Process(setup, options.layers, options.logs) for setup in setups}
        for process in processes.values():
            stack.callback(process.stop)
        say(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.layers} layers")
        free, _ = torch.cuda.mem_get_info()
        return int(not run(processes, options.schemes, options.repeats, free))


if __name__ == "__main__":
    sys.exit(main())
