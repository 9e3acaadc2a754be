"""Time cumoe beside the peers that are installed, check every output, and write the tables."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import docs, machine, report, run, summary, tables
from benchmarks.report import Results
from benchmarks.suites import SUITES, family, select

NAMES = list(dict.fromkeys(name for suite in SUITES for name in (family(suite), suite)))
RESULTS = Path(__file__).parent / "results"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", default=[], choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    add("--sizes", nargs="+", default=[], type=int, metavar="N", help="in place of each suite's")
    add("--only", nargs="+", default=[], metavar="NAME", help="rows whose names contain one")
    add("--burst-only", action="store_true", help="leave out the sustained times")
    add("--json", type=Path, metavar="PATH", help="default: benchmarks/results/<card>.json")
    add("--no-docs", action="store_true", help="leave the docs' tables and chart alone")
    add("--from-json", type=Path, metavar="PATH", help="time nothing: render this saved run")
    add("--compile-limit", type=float, metavar="S", help="for each cell; 240 s, cumoe 120 s")
    add("--turn-limit", type=float, default=30, metavar="S", help="for each cell's timing; 30 s")
    args = parser.parse_args(argv)
    if any(size < 1 for size in args.sizes):
        parser.error("--sizes must be positive")
    if not all(limit is None or 0 < limit < 1e6 for limit in (args.compile_limit, args.turn_limit)):
        parser.error("a limit must be a positive number of seconds, under a million")
    if args.from_json and (args.suite or args.sizes or args.only or args.burst_only or args.json):
        parser.error("--from-json times nothing, so of the other options it takes only --no-docs")
    return args


def publish(shown: Mapping[str, Results], write_docs: bool) -> None:
    """Print the results of `shown`, and write the docs' tables from the latest in RESULTS."""
    parts = [
        "Times are microseconds: burst / sustained.",
        tables.conditions(shown),
        *tables.render(shown).values(),
        summary.failures(shown),
        summary.render(shown),
    ]
    print("", *filter(None, parts), sep="\n\n", flush=True)
    if write_docs and (missing := docs.rewrite(report.latest(RESULTS))):
        print(f"\nThe docs are left as they are, since the saved runs lack {', '.join(missing)}.")


def benchmark(args: argparse.Namespace) -> int:
    started = time.monotonic()
    suites = select(args.suite, args.sizes, args.only)
    if not suites:
        raise ValueError(f"no row's name contains {' or '.join(args.only)}")
    card = machine.card()
    path = args.json or RESULTS / f"{report.card_slug(card.name)}.json"
    old, new = report.load(path) if path.exists() else {}, run.new_results(suites, card.name)
    for name, results in new.items():
        if skipped := tables.not_run(results):
            print(f"{name}: {skipped}", flush=True)

    def save() -> None:
        report.save(report.merged(old, new), path)

    save()
    jobs = run.jobs(suites, run.Settings(not args.burst_only, args.compile_limit, args.turn_limit))
    try:
        run.collect(new, jobs, card.gigabytes, save)
    except KeyboardInterrupt:
        publish(report.merged({}, new), write_docs=False)
        return fail(f"cut short; the results so far are in {path}")
    publish(new, write_docs=not args.no_docs)
    print(f"\nTook {time.monotonic() - started:.0f} s. Saved in {path}.")
    if failed := [name for name, results in new.items() if results.our_failures()]:
        return fail(f"cumoe's output is wrong or missing in {', '.join(failed)}")
    return 0


def fail(message: str) -> int:
    sys.stdout.flush()
    print(f"benchmarks: {message}", file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        if args.from_json:
            publish(report.load(args.from_json), write_docs=not args.no_docs)
            return 0
        return benchmark(args)
    except (OSError, ValueError) as error:
        return fail(str(error))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped
    sys.exit(main())
