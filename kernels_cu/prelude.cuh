// What every kernel can use without including it. The host compiles this file first, then a
// definition of SETTINGS, then the kernel's own file (see program_text in
// cumoe/runtime/sources.py).
//
// A kernel that has compile-time settings declares them as one config struct, and fills it with
// `constexpr SomeConfig CONFIG = SETTINGS`. The host gives every field that has no initializer, by
// name. The fields that have one are derived from the others. An initializer may not call a
// function, not even the == of Element, or NVRTC refuses the next one with "attempt to access
// expired storage".
#include "common/types.cuh"
#include "common/vector.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"
#include "ptx/mma.cuh"
