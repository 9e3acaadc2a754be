"""FlashInfer's `cutlass_fused_moe` and its benchmark's `run`, on cumoe. See docs/upstream.md."""

from ...base.display import publish
from ..dropin.cache import refresh as refresh
from .activations import *
from .bench import *
from .fused_moe import *
from .preparation import *

publish(globals())
