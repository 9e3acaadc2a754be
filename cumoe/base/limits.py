"""The sizes and the alignment that the kernels can take. NumPy is held to the sizes too."""

import math

ALIGNMENT = 16
"""TMA, `cp.async` and the widest loads need addresses that are a multiple of this many bytes."""

MAX_EXPERTS = 4096
"""The plan kernel keeps its counters for each expert in shared memory."""

MAX_ROWS = 2**31 - 2**20
"""Row numbers are 32-bit, with room for a tile past the last row."""

MAX_WIDTH = 2**24
"""Of N and K. One row of weights, or eight interleaved ones, has a 32-bit stride in bytes."""

MAX_GROUPS = 32
"""On a GPU, each of a router's groups needs a lane of its own."""

MAX_K = 2048
"""On a GPU, a token's slots lie in shared memory beside its keys."""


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


def check_router(call: str, k: int, n_groups: int) -> None:
    """Check the limits that only the GPU has."""
    for name, value, most in ("n_groups", n_groups, MAX_GROUPS), ("k", k, MAX_K):
        if value > most:
            raise ValueError(
                f"{call}: {name} is {value}, but the GPU takes at most {most}; "
                "choose fewer, or use NumPy arrays"
            )
