"""`sgl_kernel.gemm`, on cumoe's verbs. See docs/upstream.md."""

from ...base.display import publish
from ..dropin.cache import refresh as refresh
from .dense import *
from .gptq import *
from .marlin import *
from .nvfp4 import *
from .qserve import *
from .quantizers import *
from .shuffling import *

publish(globals())
