"""transformers' quantizer hooks, through which cumoe takes its parts out of a model being loaded.

Each part is held open by a `Pending` while transformers places the model and reads the rest.
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .division import Division

_METHOD = "cumoe"


class Pending(Module):
    """It has no weights to load, but `device_map="auto"` counts it at the size of its part."""

    def __init__(self, replaces: Module, nbytes: int) -> None:
        super().__init__()
        self.__dict__.update(replaces=replaces, nbytes=nbytes)  # as no child, and so with no keys
        self.parameter_names = [*replaces._parameters]
        self.register_buffer("room", torch.empty(1, device="meta"), persistent=False)

    def __getattr__(self, name: str) -> Any:
        """The `_init_weights` of a parent may reach in, and finds tensors on the meta device."""
        if name in self.__dict__.get("parameter_names", ()):
            return getattr(self.replaces, name)
        return super().__getattr__(name)


@register_quantization_config(_METHOD)
class Settings(QuantizationConfigMixin):
    """What `from_pretrained` hands to its quantizer. It is no part of the finished model."""

    def __init__(self, division: Division, chooses_dtype: bool) -> None:
        self.quant_method, self.division, self.chooses_dtype = _METHOD, division, chooses_dtype

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, memo: Any) -> Self:
        """transformers copies the config that holds it."""
        return self


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """It is called with the caller's map, and again with the one that is inferred."""
        self._device_map = device_map
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "from_pretrained: device_map leaves a part of the model on the disk, where cumoe "
                "cannot run it; allow more with max_memory, or choose a smaller format"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        is_inferred = isinstance(self._device_map, str)
        on_gpu = torch.cuda.is_available() if is_inferred else self.gpus()
        if not on_gpu or dtype in (torch.bfloat16, torch.float16):
            return dtype
        if not self.quantization_config.chooses_dtype:
            raise ValueError(
                f"from_pretrained: dtype is {dtype}, but on a GPU it must be bfloat16 or float16"
            )
        return torch.bfloat16

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        division = self.quantization_config.division
        division.divide(model, self.device_of_key)
        stand_ins = dict(division.absorbed)
        for part in division.parts:
            pending = Pending(model.get_submodule(part.paths[0]), part.nbytes)
            stand_ins |= dict.fromkeys(part.paths, pending)
        inside = tuple(f"{path}." for path in stand_ins)
        _untie(model, inside)
        for path, module in stand_ins.items():
            model.set_submodule(path, module)
        for key in self._device_map if isinstance(self._device_map, dict) else ():
            if key.startswith(inside):
                raise ValueError(
                    f"from_pretrained: device_map names {key}, within a module that cumoe runs as "
                    "one operator; place that module whole"
                )

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        owner = model.get_submodule(param_name.rpartition(".")[0])
        return owner.nbytes if isinstance(owner, Pending) else int(param.element_size())

    def device_of(self, path: str) -> torch.device:
        """Where the device map puts a module."""
        return self.device_of_key(f"{path}.room")

    def device_of_key(self, key: str) -> torch.device:
        return _as_device(get_device(self._device_map, key))

    def gpus(self) -> list[torch.device]:
        """Those in the device map. Layers that it offloads to the CPU run on the first."""
        devices = map(_as_device, (self._device_map or {}).values())
        return [device for device in devices if device.type == "cuda"]


def _untie(model: PreTrainedModel, inside: tuple[str, ...]) -> None:
    """Have `tie_weights` leave the keys with these prefixes alone, since they will not be there."""
    for path, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            prefix, ties = f"{path}.".lstrip("."), part.get_expanded_tied_weights_keys()
            kept = {k: v for k, v in ties.items() if not (prefix + k).startswith(inside)}
            if kept != ties:
                part._tied_weights_keys = kept
    ties = model.all_tied_weights_keys
    model.all_tied_weights_keys = {k: v for k, v in ties.items() if not k.startswith(inside)}


def _as_device(entry: int | str | torch.device) -> torch.device:
    device = torch.device("cuda", entry) if isinstance(entry, int) else torch.device(entry)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"from_pretrained: cumoe runs on a CPU or a CUDA GPU, not on {device}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise OSError(f"from_pretrained: device_map names {device}, but torch finds no GPU")
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device
