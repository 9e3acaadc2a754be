"""SGLang's `ep_moe.kernels`, on cumoe's verbs. See docs/upstream.md."""

from ....base.display import publish
from .activation import *
from .gathering import *
from .indices import *
from .scattering import *
from .sizes import *

publish(globals())
