"""The core's checks, with the call's name left blank for `calls.named` to fill."""

from functools import partial

from ...base import checks
from ...layouts import integers
from ...verbs.outputs import check_out

array = partial(checks.array, "")
choice = partial(checks.choice, "")
dtype = partial(checks.dtype, "")
flag = partial(checks.flag, "")
integer = partial(checks.integer, "")
number = partial(checks.number, "")
shape = partial(checks.shape, "")
view = partial(checks.view, "")
bits = partial(integers.check_bits, "")
equal_groups = partial(integers.equal_groups, "")
matrices = partial(integers.check_matrices, "")
part = partial(integers.check_part, "")
out = partial(check_out, "")
one_of = checks.one_of
