"""Other libraries' layouts of weights and scales, converted to and from cumoe's.

Every function takes NumPy arrays, CuPy arrays or DLPack tensors, with any leading axes, and answers
in kind. Those for weights are meant for load time: on a GPU they may wait for the device.
"""

from .gptq import from_gptq, from_shuffled_gptq, to_shuffled_gptq
from .marlin import from_marlin, from_marlin_fp8, from_marlin_nvfp4
from .published import from_awq, from_compressed_tensors, from_w4afp8
from .qserve import from_qserve_channels, from_qserve_groups
from .scales import (
    from_packed_ue8m0,
    from_swizzled,
    from_tma_aligned,
    to_packed_ue8m0,
    to_swizzled,
    to_tma_aligned,
)

__all__ = [
    "from_awq",
    "from_compressed_tensors",
    "from_gptq",
    "from_marlin",
    "from_marlin_fp8",
    "from_marlin_nvfp4",
    "from_packed_ue8m0",
    "from_qserve_channels",
    "from_qserve_groups",
    "from_shuffled_gptq",
    "from_swizzled",
    "from_tma_aligned",
    "from_w4afp8",
    "to_packed_ue8m0",
    "to_shuffled_gptq",
    "to_swizzled",
    "to_tma_aligned",
]
