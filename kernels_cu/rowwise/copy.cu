// out = x, converted to the type of out. Both are stacks of matrices with any strides.
//
// This brings an input that a kernel cannot read in place into a layout that it can, so it is plain
// rather than fast: a warp takes a strip of a row, one element for each lane at a time.
//
// It does not let the next kernel start early, since a GEMM may load its weights before it waits.
#include "rowwise/strip.cuh"

struct CopyConfig {
  Element source, target;  // the types of x and of out
};

constexpr CopyConfig C = SETTINGS;

struct CopyParams {
  Extent extent;
  Matrices x, out;
};

template <class Target, class Source> DEVICE Target converted(Source x) {
  if constexpr (is_same<Source, Target> || C.source.is_integer) return Target(x);
  else return Target(float(x));
}

extern "C" __global__ void copy(const CopyParams p) {
  const Strip<false> s(p.extent, blockIdx.x);
  ptx::griddep_wait();
  if (!s.exists) return;
  const int first = s.first - 7 * lane_id();  // where the strip starts, plus the lane's number
  for (int column = first; column < min(first + VECTORS * s.stride, s.end); column += 32)
    element<Type<C.target>>(p.out, s.matrix, s.row, column) =
        converted<Type<C.target>>(element<Type<C.source>>(p.x, s.matrix, s.row, column));
}
