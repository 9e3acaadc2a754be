"""Time cumoe beside the peers that are installed, check every output, and write the tables."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import docs, machine, run, tables
from benchmarks.report import Report, card_slug
from benchmarks.suites import SUITES, select

RESULTS = Path(__file__).parent / "results"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", default=[], choices=SUITES, metavar="NAME", help=", ".join(SUITES))
    add("--sizes", nargs="+", default=[], type=int, metavar="N", help="in place of each suite's")
    add("--only", nargs="+", default=[], metavar="NAME", help="rows whose names contain one")
    add("--json", type=Path, metavar="PATH", help="default: benchmarks/results/<card>.json")
    add("--no-docs", action="store_true", help="leave docs/performance.md as it is")
    add("--from-json", type=Path, metavar="PATH", help="time nothing: render this saved run")
    add("--compile-limit", type=float, default=300, metavar="S", help="for all workers; 300 s")
    add("--turn-limit", type=float, default=60, metavar="S", help="for each worker's timing; 60 s")
    args = parser.parse_args(argv)
    if any(size < 1 for size in args.sizes):
        parser.error("--sizes must be positive")
    if args.from_json and (args.suite or args.sizes or args.only or args.json):
        parser.error("--from-json times nothing, so it takes no --suite, --sizes, --only or --json")
    return args


def publish(report: Report, *, write_docs: bool) -> None:
    rendered = {suite: tables.render(report, suite) for suite in report.suites}
    print("\nTimes are microseconds: burst / sustained.", *rendered.values(), sep="\n\n")
    if write_docs:
        docs.rewrite(docs.PAGE, rendered)


def benchmark(args: argparse.Namespace) -> int:
    suites = select(args.suite, args.sizes, args.only)
    if not suites:
        raise ValueError(f"no row's name contains {' or '.join(args.only)}")
    report = run.new_report(suites, machine.card())
    path = args.json or RESULTS / f"{card_slug(report.card)}.json"
    for suite in report.suites:
        if skipped := tables.not_run(report, suite):
            print(f"{suite}: {skipped}", flush=True)

    try:
        run.collect(report, run.jobs(suites), path, args.compile_limit, args.turn_limit)
    except KeyboardInterrupt:
        publish(report, write_docs=False)
        return fail(f"cut short; the results so far are in {path}")
    publish(report, write_docs=not args.no_docs)
    print(f"\nTook {report.total_s:.0f} s. Saved in {path}.")
    if failures := report.our_failures():
        return fail(f"no correct output from {'; '.join(failures)}")
    return 0


def fail(message: str) -> int:
    sys.stdout.flush()
    print(f"benchmarks: {message}", file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        if args.from_json:
            publish(Report.load(args.from_json), write_docs=not args.no_docs)
            return 0
        return benchmark(args)
    except (OSError, ValueError) as error:
        return fail(str(error))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped
    sys.exit(main())
