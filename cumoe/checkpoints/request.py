"""How a caller wants a layer."""

from dataclasses import dataclass
from typing import Literal

from ..base import checks
from ..base.values import check_device
from ..calibration import Importance
from ..formats import Format
from ..shares import Share
from .families import Settings

ActFormat = Format | Literal["checkpoint"] | None


@dataclass(frozen=True)
class Request:
    """The keywords of `load`, checked as far as they can be with no checkpoint at hand.

    Only `quantize_checkpoint` asks for `zero_points`.
    """

    device: str = "cpu"
    format: Format | None = None
    act_format: ActFormat = "checkpoint"
    share: Share | None = None
    importance: Importance | None = None
    zero_points: bool = False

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
            if not (isinstance(self.importance, tuple) and len(self.importance) in (2, 3)):
                raise TypeError("load: importance must be a pair of arrays, [E, H] and [E, I]")
            object.__setattr__(self, "importance", Importance(*self.importance))
            if self.format is None:
                raise ValueError("load: importance guides the quantization, so pass format=")
        check_device(self.device)

    def check_importance(self, settings: Settings) -> None:
        """Raises unless it has the shapes of a layer with these settings."""
        if self.importance is None:
            return
        parts = {
            "importance": (self.importance, settings.num_experts, settings.latent, settings.width)
        }
        if (shared := self.importance.shared) is not None:
            checks.instance("load", "importance.shared", shared, Importance)
            count = settings.routed_shared or 1
            parts["importance.shared"] = shared, count, settings.hidden, settings.shared_width
        for name, (own, count, hidden, width) in parts.items():
            checks.array("load", f"{name}[0]", own.input, E=count, H=hidden)
            checks.array("load", f"{name}[1]", own.hidden, E=count, I=width)

    @property
    def shared_importance(self) -> Importance | None:
        return None if self.importance is None else self.importance.shared

    @property
    def keeps_activations(self) -> bool:
        """Whether the activations are to be quantized as the checkpoint means them to be."""
        return isinstance(self.act_format, str) and self.act_format == "checkpoint"

    @property
    def for_gpu(self) -> bool:
        return check_device(self.device) is not None
