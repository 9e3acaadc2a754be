"""The tokens of `--input`."""

import math
from pathlib import Path

import numpy as np

from ..base.dtypes import BF16
from ..base.values import move
from ..interop.core.dlpack import Array
from ..layer import MoE
from ..router import check_tokens
from .models import random_tokens, token_type


class Tokens:
    """Those in a file, or else random ones. The file is read at once, before any download."""

    def __init__(self, command: str, path: Path | None) -> None:
        self.command, self.path = command, path
        self._given = None if path is None else self._read(path)

    def __str__(self) -> str:
        return "random" if self.path is None else f"from {self.path}"

    @property
    def count(self) -> int | None:
        """How many the file holds, if there is one."""
        return None if self._given is None else math.prod(self._given.shape[:-1])

    def first(self, count: int, moe: MoE, device: str) -> Array:
        """`[count, H]`, in the layer's type."""
        if self._given is None:
            return random_tokens(moe, count, device)
        check_tokens(f"{self.command} --input", self._given, moe.router)
        x = self._given.reshape(self.count, -1)[:count].astype(token_type(moe))
        if not np.isfinite(x).all():
            raise ValueError(
                f"{self.command}: --input must hold only numbers that are finite in {x.dtype}"
            )
        return move(x, device)

    def _read(self, path: Path) -> Array:
        with path.open("rb") as file:
            try:
                x = np.lib.format.read_array(file)
            except ValueError as error:
                raise ValueError(
                    f"{self.command}: {path} is not what numpy.save writes: {error}"
                ) from error
        if not x.size:
            raise ValueError(f"{self.command}: {path} must hold at least one token")
        return x.view(BF16) if x.dtype == "V2" else x  # V2 is what numpy.save makes of bfloat16.
