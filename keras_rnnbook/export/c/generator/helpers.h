#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "This code tests for NaN. Compile it without -ffast-math and -ffinite-math-only."
#endif

#ifdef __GNUC__
#define RB_ALIGNED __attribute__((aligned(64)))
#else
#define RB_ALIGNED
#endif

/* The next loop's iterations are independent. Clang would not vectorise one that works in place. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define RB_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define RB_INDEPENDENT
#endif


/* Returns the r for which exp(x) = 2^n exp(r), with |r| at most log(2) / 2. The last bits of
 * `bits` become those of n. */
static inline float rb_reduce(float x, uint32_t *bits) {
  const float shifted = x * 1.442695f + 12582912.0f;
  float n;
  memcpy(bits, &shifted, sizeof *bits);
  n = (float)((int32_t)(*bits & 0x7fffff) - 0x400000);
  return x - n * 0.693359375f + n * 0.00021219444f;
}


/* Returns 2^n, given n in the last bits. It is 0 for -127, and infinite for 128. */
static inline float rb_power_of_two(uint32_t bits) {
  float power;
  bits = (bits + 127) << 23;
  memcpy(&power, &bits, sizeof power);
  return power;
}


/* It is 0 below -87. */
static inline float rb_exp(float x) {
  uint32_t bits;
  const float r = rb_reduce(x < -87.5f ? -87.5f : x > 89.0f ? 89.0f : x, &bits);
  float p = 0.0013752758f * r + 0.008366193f;
  p = p * r + 0.041669216f;
  p = p * r + 0.16666542f;
  p = p * r + 0.4999999f;
  p = p * (r * r) + r + 1.0f;
  return (p + p) * rb_power_of_two(bits - 1); /* n may be 128. */
}


/* By Pade, exp(r) is (even + odd) / (even - odd), and the sigmoid shares that division. It is 0
 * below -87. */
static inline float rb_sigmoid(float x) {
  uint32_t bits;
  const float r = rb_reduce(fabsf(x) > 87.0f ? (x < 0 ? 89.0f : -87.0f) : -x, &bits);
  const float even = 0.1f * (r * r) + 1.0f;
  const float odd = (0.008333333f * (r * r) + 0.5f) * r;
  return (even - odd) / ((even + odd) * rb_power_of_two(bits) + (even - odd));
}


/* The rational function of this degree with the least relative error up to 9, where tanh is 1. */
static inline float rb_tanh(float x) {
  const float a = fabsf(x) > 9.0f ? 9.0f : fabsf(x);
  const float u = a * a;
  /* The halves of each polynomial are computed side by side. */
  const float p = ((1.3419819e-8f * u + 2.066126e-5f) * u + 0.003498996f) * (u * u * a) +
                  (0.1338398f * a * u + a);
  const float q = ((7.804728e-7f * u + 0.00032910382f) * u + 0.025890205f) * (u * u) +
                  (0.467173f * u + 1.0f);
  return copysignf(p > q ? q : p, x) / q;
}


/* A divisor of 0 has failed a check by now, or soon will. */
static inline int64_t rb_divide(int64_t a, int64_t b) {
  if (b == -1) return (int64_t)(0 - (uint64_t)a);
  return b == 0 ? 0 : a / b;
}
