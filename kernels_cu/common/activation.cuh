// The activation functions, for the GEMMs' epilogues and for activate_quantize.cu.
// Reference: cumoe.reference.activate.
#pragma once

// As cumoe.activations.KINDS.
enum class Kind { identity, relu2, geglu, swiglu, swiglu_step, geglu_tanh, swiglu_softcap };

struct Parameter {
  const float* by_expert;  // or null, for `value`
  float value;
};

struct ActivationParams {
  Parameter alpha, beta, limit, gate_limit;
};

// One expert's activation. A ROUGH sigmoid is within 2^-12 of the true one, and twice as fast.
template <Kind KIND, bool ROUGH = false> struct Activation {
  float alpha, beta, limit, gate_limit;

  DEVICE Activation(const ActivationParams& p, int expert)
      : alpha(read(p.alpha, expert)), beta(read(p.beta, expert)), limit(read(p.limit, expert)),
        gate_limit(read(p.gate_limit, expert)) {}

  DEVICE float operator()(float x) const {
    if (KIND == Kind::swiglu) return swish(ptx::min_nan(x, limit), alpha);
    if (KIND == Kind::swiglu_step) return ptx::min_nan(swish(x, 1.f), limit);
    if (KIND == Kind::swiglu_softcap) return times_sigmoid(soft_cap(x, gate_limit), x, 1.f);
    // (1 + tanh(t)) / 2 is sigmoid(2 t), and t is sqrt(2 / pi) * (x + 0.044715 x^3).
    if (KIND == Kind::geglu_tanh) return swish(x, fmaf(0.07135482f, x * x, 1.59576912f));
    if (KIND == Kind::geglu) return 0.5f * x * (1.f + erff(x * 0.70710678f));
    if (KIND == Kind::relu2) return ptx::max_nan(x, 0.f) * ptx::max_nan(x, 0.f);
    return x;
  }

  DEVICE float operator()(float gate, float up) const {
    if (KIND == Kind::swiglu_softcap) return (*this)(gate) * soft_cap(up, limit);
    return (*this)(gate) * (ptx::max_nan(ptx::min_nan(up, limit), -limit) + beta);
  }

 private:
  static DEVICE float read(const Parameter& p, int expert) {
    return p.by_expert ? p.by_expert[expert] : p.value;
  }

  // value * sigmoid(slope * x)
  static DEVICE float times_sigmoid(float value, float x, float slope) {
    if (ROUGH) return fmaf(0.5f * value, ptx::tanh(0.5f * x * slope), 0.5f * value);
    return __fdividef(value, 1.f + __expf(-slope * x));
  }

  static DEVICE float swish(float x, float slope) { return times_sigmoid(x, x, slope); }

  static DEVICE float soft_cap(float x, float cap) {
    const float ratio = __fdividef(x, cap);
    const float capped = cap * (ROUGH ? ptx::tanh(ratio) : tanhf(ratio));
    return cap < 0x1p64f ? capped : x;  // Infinity is no cap, nor is one that would flush `ratio`.
  }
};
