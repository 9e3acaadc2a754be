"""What a config says of a model's MoE layers.

architecture   the family that a config names, its MoE layers, and each one's `Settings`
sigmoid        the families that score each expert on its own
softmax        the families that score the experts by a softmax
family         what a row of those two tables can say
rules          the readers of config keys that rows are made of
keys           the spellings of those keys
"""

from .architecture import FAMILIES, Architecture, Settings
from .family import Family

__all__ = ["FAMILIES", "Architecture", "Family", "Settings"]
