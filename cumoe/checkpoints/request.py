"""How a caller wants a layer."""

from dataclasses import dataclass
from typing import Literal

from ..base import checks
from ..base.values import check_device
from ..formats import Format
from ..interop.core.dlpack import Array
from ..shares import Share

ActFormat = Format | Literal["checkpoint"] | None
Importance = tuple[Array, Array]


@dataclass(frozen=True)
class Request:
    """The keywords of `load`, checked as far as they can be with no checkpoint at hand."""

    device: str = "cpu"
    format: Format | None = None
    act_format: ActFormat = "checkpoint"
    share: Share | None = None
    importance: Importance | None = None

    def __post_init__(self) -> None:
        if not (self.keeps_activations or isinstance(self.act_format, Format | None)):
            raise TypeError(
                f"load: act_format is {self.act_format!r}, but must be a Format, None or "
                "'checkpoint'"
            )
        if self.format is not None:
            checks.instance("load", "format", self.format, Format)
        if not isinstance(self.share, Share | None):
            raise TypeError(
                f"load: share is {self.share!r}, but must be a cumoe.parallel.Share or None"
            )
        if self.importance is not None:
            if not (isinstance(self.importance, tuple) and len(self.importance) == 2):
                raise TypeError("load: importance must be a pair of arrays, [E, H] and [E, I]")
            if self.format is None:
                raise ValueError("load: importance guides the quantization, so pass format=")
        check_device(self.device)

    @property
    def keeps_activations(self) -> bool:
        """Whether the activations are to be quantized as the checkpoint means them to be."""
        return isinstance(self.act_format, str) and self.act_format == "checkpoint"

    @property
    def for_gpu(self) -> bool:
        return check_device(self.device) is not None
