"""24 layers of Qwen3.5-35B-A3B's shape, with random weights: cumoe against transformers' backends.

    python -m benchmarks.frameworks.whole_model [plain] [compiled] [prefill] [loading]

Each contender has a process of its own. They build and compile side by side, and are timed one at a
time. Each result is printed as it comes, and a table at the end. It needs about 110 GB on the GPU.
The exit status is 1 if cumoe fails anywhere.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

import cumoe
from benchmarks.frameworks.attempts import attempt

WORK: dict[str, Any] = {"shape": {"num_hidden_layers": 24}}
TINY = {
    "shape": {
        **{"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 64},
        **{"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8},
        **{"shared_expert_intermediate_size": 128, "num_attention_heads": 2},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts_per_tok": 2},
    },
    **{"device": "cpu", "prompt": 4, "new_tokens": 3, "prefill": (1, 8), "compiler": "aot_eager"},
}
SAVED_LAYERS = 2
ROUNDS = ("plain", "compiled", "prefill", "loading")
CONTENDERS: dict[str, tuple[Any, ...]] = {
    "cumoe, BF16": ("cumoe",),
    "batched_mm": ("batched_mm",),
    "grouped_mm": ("grouped_mm",),
    "cumoe, FP8": ("cumoe", cumoe.FP8_BLOCK, cumoe.FP8_GROUP),
    "cumoe, INT4": ("cumoe", cumoe.INT4),
    "cumoe, FP8 with attention": ("cumoe", cumoe.FP8_BLOCK, cumoe.FP8_GROUP, True),
}
THEIRS = ("batched_mm", "grouped_mm")
OURS = [name for name in CONTENDERS if name not in THEIRS]
TURNS = {"compiled": 15, "prefill": 5}
ROWS = {
    "plain": "Decode, ms a token",
    "theirs": "The faster of transformers' backends, in turn with it",
    "ratio": "That time over cumoe's, the median of the turns",
    "compiled": "Decode, compiled, ms a token",
    "host": "Host time of a block, us",
    "prefill": "Prefill, ms",
    "memory": "Memory, GB",
    "loading": f"Loading {SAVED_LAYERS} BF16 layers, s",
    "peak": "Peak of loading above the model, GB",
    "kernels": "Compiling cumoe's kernels, s",
    "compiling": "torch.compile, s",
    "error": "Blocks' error against grouped_mm",
}

_contender: Any = None


def _start(work: dict[str, Any], *arguments: Any) -> None:
    """In a contender's process. The first process never imports torch."""
    from benchmarks.frameworks.contender import Contender, Workload

    global _contender
    _contender = Contender(Workload(**work), *arguments)


def _call(step: str, *arguments: Any) -> Any:
    return getattr(_contender, step)(*arguments)


class Race(ExitStack):
    """The contenders' processes, and their results by name and row."""

    def __init__(self, work: dict[str, Any]) -> None:
        super().__init__()
        self.results: dict[str, dict[str, Any]] = defaultdict(dict)
        self.failed: set[str] = set()
        self._began = time.perf_counter()
        self._pools = {name: self._process(work, *own) for name, own in CONTENDERS.items()}

    def _process(self, *arguments: Any) -> Any:
        context = multiprocessing.get_context("spawn")
        return self.enter_context(ProcessPoolExecutor(1, context, _start, arguments))

    def together(self, steps: Iterable[tuple[Any, ...]]) -> None:
        """Each step is a contender's name, the name of a method, and its arguments."""
        started = [(name, step, self._submit(name, step, *rest)) for name, step, *rest in steps]
        for name, step, future in started:
            found = future and attempt(future.result)
            if found is None:
                self.failed.add(name)
            self.results[name] |= found or {}
            numbers = (f"{key} {found[key]:.3f}" for key in ROWS if key in (found or ()))
            outcome = "failed" if found is None else ", ".join(numbers)
            print(
                f"{time.perf_counter() - self._began:4.0f} s  {name}, {step}: {outcome}", flush=True
            )

    def in_turn(self, names: Iterable[str], step: str, *arguments: Any) -> None:
        for name in names:
            self.together([(name, step, *arguments)])

    def in_pairs(self, theirs: str, step: str) -> None:
        """Each of ours takes a step in turn with a backend, since the host's speed drifts.

        A contender's ratio is the median of its turns', and the least against any backend.
        """
        self.in_turn([theirs], "hold")
        for ours in OURS:
            self.in_turn([ours], "hold")
            turns = [
                [self._time(name, step) for name in (ours, theirs)] for _ in range(TURNS[step] + 1)
            ]
            self.in_turn([ours], "let_go")
            if not (turns := [turn for turn in turns[1:] if all(turn)]):  # The first warms up.
                continue
            for name, times in zip((ours, theirs), zip(*turns, strict=True), strict=True):
                self.results[name].setdefault(f"{step} times", []).extend(times)
                self.results[name][step] = statistics.median(self.results[name][f"{step} times"])
            ratio, key = statistics.median(other / own for own, other in turns), f"{step} ratio"
            self.results[ours][key] = min(ratio, self.results[ours].get(key, ratio))
            print(f"{step}: {theirs} over {ours} is {ratio:.3f}", flush=True)
        self.in_turn([theirs], "let_go")

    def _time(self, name: str, step: str) -> float:
        """Milliseconds, or 0 if it fails."""
        future = self._submit(name, step)
        if found := future and attempt(future.result):
            return found[step]
        self.failed.add(name)
        return 0

    def _submit(self, name: str, *call: Any) -> Any:
        return attempt(lambda: self._pools[name].submit(_call, *call))


def run(race: Race, rounds: Iterable[str], folder: str) -> None:
    saving = [("grouped_mm", "save", folder, SAVED_LAYERS)] if "loading" in rounds else []
    race.together([*((name, "build") for name in CONTENDERS), *saving])
    if "plain" in rounds:
        race.in_turn(CONTENDERS, "decode")
    if "compiled" in rounds:
        race.together((name, "compile") for name in CONTENDERS)
        for theirs in THEIRS:
            if "compiling" in race.results[theirs]:
                race.in_pairs(theirs, "compiled")
    if "prefill" in rounds:  # batched_mm copies an expert for each slot, which no GPU could hold.
        race.in_pairs("grouped_mm", "prefill")
    if "loading" in rounds:  # `format=` leaves the attention as it is
        loaders = (name for name in CONTENDERS if name != "batched_mm" and "attention" not in name)
        race.in_turn(loaders, "load", folder)


def print_table(results: dict[str, dict[str, Any]]) -> None:
    exact = results["grouped_mm"].get("outputs")
    for own in results.values():
        if exact is not None and "outputs" in own:  # of the median token: rounding reroutes some
            errors = np.linalg.norm(own["outputs"] - exact, axis=1)
            own["error"] = np.median(errors / np.linalg.norm(exact, axis=1))
    print(f"\n| | {' | '.join(CONTENDERS)} |\n|---|{'--:|' * len(CONTENDERS)}")
    for key, title in ROWS.items():
        cells = []
        for name in CONTENDERS:
            number, over = results[name].get(key), results[name].get(f"{key} ratio")
            ratio = f" ({over:.2f}x)" if over else ""
            cells.append(
                "" if number is None else f"{number:.{3 if key == 'error' else 2}f}{ratio}"
            )
        if any(cells):
            print(f"| {title} | {' | '.join(cells)} |")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="*", help=f"some of {', '.join(ROUNDS)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="only try it out, on the CPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.rounds) - set(ROUNDS):
        parser.error(f"there is no round {unknown.pop()}")
    # Otherwise each process would start a compiler, and a thread, for every core.
    share = str(max(1, (os.cpu_count() or 1) // len(CONTENDERS)) + 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", share)
    os.environ.setdefault("OMP_NUM_THREADS", share)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with tempfile.TemporaryDirectory() as folder, Race(TINY if options.tiny else WORK) as race:
        run(race, options.rounds or ROUNDS, folder)
        print_table(race.results)
    return int(bool(race.failed - set(THEIRS)))


if __name__ == "__main__":
    sys.exit(main())
