// exp, log, tanh and erf on vectors of float32, for Inductor's loops. Each is within 3 units in the
// last place. They have no branches, and are inlined: a call to a library would spill
// every register, and its steps could not fill the waits of the rest of the formula.
// The polynomials are minimax fits, lowest power first.

namespace quick {

#define AS_PYTORCH(name) \
  template <class T>     \
  inline T name(T x) {   \
    return x.name();     \
  }
AS_PYTORCH(erf);
AS_PYTORCH(exp);
AS_PYTORCH(log);
AS_PYTORCH(tanh);

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#define INLINE inline __attribute__((always_inline))

using Floats = at::vec::Vectorized<float>;
using Ints = at::vec::Vectorized<int32_t>;
using Pair = at::vec::VectorizedN<float, 2>;

// Adding this rounds to an integer, and leaves that in the low bits.
constexpr float ROUNDER = 0x1.8p23f;
// The first part has so few bits that its product with an exponent is exact. Both are positive,
// so that an infinite exponent gives an infinite logarithm.
constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = M_LN2 - LN2_HIGH;
constexpr int MANTISSA_BITS = 23, BIAS = 127;

INLINE Ints bits(Floats x) { return at::vec::cast<int32_t>(x); }
INLINE Floats from_bits(Ints x) { return at::vec::cast<float>(x); }
INLINE Floats two_to(Ints n) { return from_bits((n + Ints(BIAS)) << Ints(MANTISSA_BITS)); }
INLINE Floats with_sign_of(Floats x, Floats size) { return size | (x & Floats(-0.f)); }

INLINE Floats polynomial(Floats, float last) { return last; }
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  return fmadd(polynomial(x, rest...), x, Floats(first));
}

// e^x = 2^n * (1 + excess)
struct Power {
  Ints integer_n;
  Floats n, excess;
};

INLINE Power power(Floats x) {
  Floats rounded = fmadd(x, Floats(M_LOG2E), Floats(ROUNDER)), n = rounded - Floats(ROUNDER);
  Floats r = fmadd(n, Floats(-LN2_LOW), fmadd(n, Floats(-LN2_HIGH), x));
  Floats curve = polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.00836626f, 0.0013870655f);
  return {bits(rounded) - bits(ROUNDER), n, fmadd(curve, r * r, r)};
}

INLINE Floats tanh(Floats x) {
  Floats size = clamp_max(x.abs(), Floats(10.f));
  auto [n, _, excess] = power(size + size);
  Floats scale = two_to(n), expm1 = fmadd(excess, scale, scale - Floats(1.f));
  return with_sign_of(x, expm1 / (expm1 + Floats(2.f)));
}

// Of 2^n * (1 + f), where 1 + f is between the roots of a half and of 2.
INLINE Floats logarithm(Floats n, Floats f) {
  Floats curve = polynomial(f, -0.4999999f, 0.33333945f, -0.25001773f, 0.19962235f, -0.16570395f,
                            0.149165f, -0.14307176f, 0.08737684f);
  return fmadd(n, Floats(LN2_HIGH), fmadd(curve, f * f, n * Floats(LN2_LOW)) + f);
}

// Underflow is slow on some processors, and common under attention's mask. So `exp` skips it.
constexpr float EXP_IS_ZERO = -104.f, EXP_IS_INFINITE = 89.f;

#if defined(CPU_CAPABILITY_AVX512)
// Masks, and instructions for exponents and small tables, about halve the steps.

INLINE Floats exp(Floats x) {
  __mmask16 is_above_zero = _mm512_cmp_ps_mask(x, Floats(EXP_IS_ZERO), _CMP_NLE_UQ);
  Power split = power(_mm512_maskz_min_ps(is_above_zero, Floats(EXP_IS_INFINITE), x));
  return _mm512_maskz_scalef_ps(is_above_zero, split.excess + Floats(1.f), split.n);
}

INLINE Floats log(Floats x) {
  Floats mantissa = _mm512_getmant_ps(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_nan);
  Floats n = _mm512_getexp_ps(x), one(1.f);
  __mmask16 is_large = _mm512_cmp_ps_mask(mantissa, Floats(M_SQRT2), _CMP_GT_OQ);
  mantissa = _mm512_mask_mul_ps(mantissa, is_large, mantissa, Floats(0.5f));
  return logarithm(_mm512_mask_add_ps(n, is_large, n, one), mantissa - one);
}

// Taylor's series for erf round 16 points, one in each lane. At the last, erf rounds to 1.
static const struct ErfSeries {
  static constexpr int DEGREE = 7;
  static constexpr float SPACING = 17.f / 64;
  alignas(64) float terms[DEGREE + 1][16];

  ErfSeries() {
    for (int i = 0; i < 16; i++) {
      double x = i * SPACING, before = 0, term = M_2_SQRTPI * std::exp(-x * x);
      terms[0][i] = std::erf(x);
      // From erf'' = -2 x erf'.
      for (int k = 1; k <= DEGREE; k++) {
        terms[k][i] = term;
        before = std::exchange(term, -2 * (x * k * term + (k - 1) * before) / (k * (k + 1)));
      }
    }
  }
} ERF;

INLINE Floats erf(Floats x) {
  Floats size = clamp_max(x.abs(), Floats(15 * ERF.SPACING));
  Floats rounded = fmadd(size, Floats(1 / ERF.SPACING), Floats(ROUNDER));
  Floats offset = fmadd(rounded - Floats(ROUNDER), Floats(-ERF.SPACING), size);
  auto term = [&](int k) {
    return _mm512_permutexvar_ps(bits(rounded), Floats::loadu(ERF.terms[k]));
  };
  Floats sum = term(ERF.DEGREE);
#pragma GCC unroll 8
  for (int k = ERF.DEGREE - 1; k >= 0; k--) sum = fmadd(sum, offset, Floats(term(k)));
  return with_sign_of(x, sum);
}

#else

INLINE Floats exp(Floats x) {
  Floats is_above_zero = x != clamp_max(x, Floats(EXP_IS_ZERO));
  auto [n, _, excess] = power(clamp_max(x & is_above_zero, Floats(EXP_IS_INFINITE)));
  // In two steps, as 2^n itself may be out of range.
  Ints half = n >> Ints(1);
  Floats scale = two_to(half);
  return (fmadd(excess, scale, scale) * two_to(n - half)) & is_above_zero;
}

INLINE Floats log(Floats x) {
  Floats is_subnormal = x < Floats(0x1p-126f);
  Ints normal = bits(Floats::blendv(x, x * Floats(0x1p23f), is_subnormal));
  Ints exponent = (normal - bits(M_SQRT1_2)) >> Ints(MANTISSA_BITS);
  Floats f = from_bits(normal - (exponent << Ints(MANTISSA_BITS))) - Floats(1.f);
  Floats n = at::vec::convert<float>(exponent) - (is_subnormal & Floats(23.f));
  Floats y = Floats::blendv(x, logarithm(n, f), x < Floats(INFINITY));
  return Floats::blendv(y, Floats(-INFINITY), x == Floats(0.f)) | (x < Floats(0.f));
}

INLINE Floats erf(Floats x) {
  Floats size = clamp_max(x.abs(), Floats(4.f));
  Floats slope = polynomial(size * size, 0.12837915f, -0.37612507f, 0.112819605f, -0.026772043f,
                            0.005001376f, -0.000603366f);
  // Further out it is 1 - 2^tail.
  Floats tail = polynomial(size, -0.002465447f, -1.6169748f, -0.9375968f, -0.13229945f,
                           0.022762872f, -0.0018430512f);
  // Not by adding and subtracting ROUNDER, which -funsafe-math-optimizations would cancel.
  Floats n = tail.round(), r = tail - n, rounded = n + Floats(ROUNDER);
  Floats rest =
      polynomial(r, 1.f, 0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269406f);
  Floats far = Floats(1.f) - from_bits(bits(rest) + (bits(rounded) << Ints(MANTISSA_BITS)));
  return with_sign_of(x, Floats::blendv(fmadd(slope, size, size), far, size > Floats(0.875f)));
}

#endif

#define ON_PAIRS(name) \
  INLINE Pair name(Pair x) { return Pair(name(x[0]), name(x[1])); }
ON_PAIRS(erf) ON_PAIRS(exp) ON_PAIRS(log) ON_PAIRS(tanh)
#endif

}  // namespace quick
