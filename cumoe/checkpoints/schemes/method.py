"""What every quantization method provides: the `Scheme` of each module."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

from ..config import Config
from ..linear import Linear
from .patterns import Names
from .scheme import Scheme


class Method(ABC):
    """One `quant_method`, with a checkpoint's settings.

    A module goes by its whole name, and is `routed` if it is a projection of the routed experts.

    Attributes:
        config: The `quantization_config`.
        model: The whole config.json, where a few models keep some of the settings.
    """

    name: ClassVar[str]
    exclusion_keys: ClassVar[tuple[str, ...]] = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, config: Config, model: Config) -> None:
        self.config, self.model = config, model

    def __call__(self, module: str, routed: bool = False) -> Scheme:
        """The scheme of a module that is known to be quantized."""
        self.check(module)
        return self.scheme(module, routed)

    def stated(self, module: str, routed: bool = False) -> Scheme | None:
        """A module's scheme by the config alone: None if that leaves it unquantized."""
        self.check(module)
        return None if self.excludes(module, routed) else self.scheme(module, routed)

    def scheme_of(self, linear: Linear, routed: bool = False) -> Scheme | None:
        """A module's scheme: None if its tensors are unquantized, whatever the config says."""
        self.check(module := linear.tensors.prefix + linear.module)
        if linear.is_unquantized:
            return None
        scheme = self.scheme(module, routed)
        return (scheme.otherwise and scheme.fitting(linear)) or scheme

    # What a method defines.

    @abstractmethod
    def scheme(self, module: str, routed: bool) -> Scheme:
        """The scheme that the config gives a module, if it is quantized."""

    def excludes(self, module: str, routed: bool) -> bool:
        """Whether the config leaves a module unquantized."""
        return module in self._excluded

    def check(self, module: str) -> None:  # noqa: B027
        """Raises if a module, quantized or not, needs a step that cumoe does not take."""

    def check_whole_model(self) -> None:  # noqa: B027
        """Raises if any part of the model does, such as attention."""

    @cached_property
    def _excluded(self) -> Names:
        texts = [text for key in self.exclusion_keys for text in self.config.texts(key, [])]
        return Names(texts, self.config.where)


class Uniform(Method):
    """A method with one scheme for the `routed` experts, and one for all `other` modules."""

    routed: Scheme
    other: Scheme

    def scheme(self, module: str, routed: bool) -> Scheme:
        return self.routed if routed else self.other
