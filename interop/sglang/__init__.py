"""SGLang's MoE kernels and runners, on cumoe's verbs. See docs/upstream.md."""

from ...base.display import publish
from ..dropin.cache import refresh as refresh
from .cutlass import *
from .ep_moe import *
from .marlin import *

publish(globals())
