// The activation functions, for the GEMMs' epilogues and for activate_quantize.cu.
// Reference: cumoe.reference.activate.
#pragma once

enum class Kind { identity, relu2, geglu, swiglu, swiglu_step };  // as cumoe.activations.KINDS

struct Parameter {
  const float* by_expert;  // or null, for `value`
  float value;
};

struct ActivationParams {
  Parameter alpha, beta, limit;
};

// One expert's activation. A ROUGH sigmoid is within 2^-12 of the true one, and twice as fast.
template <Kind KIND, bool ROUGH = false> struct Activation {
  float alpha, beta, limit;

  DEVICE Activation(const ActivationParams& p, int expert)
      : alpha(read(p.alpha, expert)), beta(read(p.beta, expert)), limit(read(p.limit, expert)) {}

  DEVICE float operator()(float x) const {
    if (KIND == Kind::swiglu) return swish(ptx::min_nan(x, limit), alpha);
    if (KIND == Kind::swiglu_step) return ptx::min_nan(swish(x, 1.f), limit);
    if (KIND == Kind::geglu) return 0.5f * x * (1.f + erff(x * 0.70710678f));
    if (KIND == Kind::relu2) return ptx::max_nan(x, 0.f) * ptx::max_nan(x, 0.f);
    return x;
  }

  DEVICE float operator()(float gate, float up) const {
    return (*this)(gate) * (ptx::max_nan(ptx::min_nan(up, limit), -limit) + beta);
  }

 private:
  static DEVICE float read(const Parameter& p, int expert) {
    return p.by_expert ? p.by_expert[expert] : p.value;
  }

  static DEVICE float swish(float x, float slope) {
    if (ROUGH) return fmaf(0.5f * x, ptx::tanh(0.5f * x * slope), 0.5f * x);
    return __fdividef(x, 1.f + __expf(-slope * x));
  }
};
