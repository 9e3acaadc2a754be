"""How the commands print."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


def say(label: str, *lines: str) -> None:
    """Print `lines` in a column beside their label."""
    for index, line in enumerate(lines):
        print(f"{'' if index else label:<10}{line}", flush=True)


def say_table(rows: Iterable[dict[str, str]]) -> None:
    """Print rows in columns, under their keys."""
    rows = list(rows)
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print(*map(str.rjust, line, widths), sep="  ")


def say_json(**report: object) -> None:
    """Print one object, with formats and types by their names."""
    print(json.dumps(report, indent=1, default=str, allow_nan=False))


@contextmanager
def progress(steps: int, first: str) -> Iterator[Callable[[str], None]]:
    """A bar on stderr, and the function that ends a step and names the next."""
    from tqdm import tqdm

    shape = "{l_bar}{bar}| {n}/{total} [{elapsed}]"
    with tqdm(desc=first, total=steps, leave=False, mininterval=0, bar_format=shape) as bar:

        def step(name: str) -> None:
            bar.set_description(name, refresh=False)
            bar.update()

        yield step
