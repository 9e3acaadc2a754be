"""The sizes that the kernels' 32-bit integers can count. NumPy is held to them too."""

import math

MAX_EXPERTS = 4096
"""The plan kernel keeps its counters for each expert in shared memory."""

MAX_ROWS = 2**31 - 2**20
"""Row numbers are 32-bit, with room for a tile past the last row."""

MAX_WIDTH = 2**24
"""Of N and K. Rows of weights, and slabs of eight such rows, have 32-bit strides in bytes."""


def ceil_div(n: int, step: int) -> int:
    return -(-n // step)


def round_up(n: int, step: int) -> int:
    return ceil_div(n, step) * step


def check_rows(call: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"{call}: this takes {rows} rows, over {MAX_ROWS}; split the tokens")


def check_matrices(call: str, name: str, shape: tuple[int, ...]) -> None:
    """Check an array that kernels take row by row, whichever matrix each is in."""
    if max(math.prod(shape[:-1]), *shape) > MAX_ROWS:
        raise ValueError(
            f"{call}: {name} is {list(shape)}, which is over {MAX_ROWS} rows or columns; split it"
        )


def check_weights(call: str, name: str, shape: tuple[int, ...]) -> None:
    if max(shape[-2:]) > MAX_WIDTH:
        raise ValueError(
            f"{call}: {name} is {list(shape)}, but a side of a matrix of weights is at most "
            f"{MAX_WIDTH}; split it"
        )
