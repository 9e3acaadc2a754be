"""Other libraries' layouts of weights and scales, converted to and from cumoe's.

Every function takes NumPy arrays, CuPy arrays or DLPack tensors, with any leading axes, and answers
in kind. Those for weights are meant for load time: on a GPU they may wait for the device.
"""

from ..base.display import publish
from .gptq import *
from .marlin import *
from .published import *
from .qserve import *
from .scales import *

publish(globals())
