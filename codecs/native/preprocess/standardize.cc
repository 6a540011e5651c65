// Plain loops, which the compiler vectorizes for each instruction set.
#include "standardize.h"

#include <algorithm>
#include <cfenv>
#include <vector>

#include "../cpu.h"
#include "../kernels.h"

namespace seqrecords {
namespace {

constexpr int64_t kBlockSize = 256;

// Turns on the default floating-point modes for a scope. TensorFlow's threads take denormals for 0, and a thread that
// is started from one of them inherits that mode.
struct DefaultFloatModes {
  DefaultFloatModes() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatModes() { std::fesetenv(&saved); }
  std::fenv_t saved;
};

uint32_t rounded_bits(double value) {
  const float rounded = static_cast<float>(value);
  return load<uint32_t>(&rounded);
}

// Division is slow. So each value is multiplied by a little less, and by a little more, than the reciprocal of its
// deviation. The quotient lies between these products. They nearly always round to the same float, which is then the
// rounded quotient too. If they do not, the block is divided.
template <class T>
__attribute__((always_inline)) inline void scale(View values, View means, View deviations, uint32_t* out) {
  constexpr double kBelowOne = 1 - 0x1p-50, kAboveOne = 1 + 0x1p-50;
  std::vector<double> reciprocals(deviations.size);
  bool are_normal = true;  // Otherwise the errors of the reciprocals may be larger.
  for (int64_t i = 0; i < deviations.size; ++i) {
    reciprocals[i] = 1 / deviations.as<double>()[i];
    are_normal &= reciprocals[i] > 1e-300 && reciprocals[i] < 1e300;
  }
  for (int64_t first = 0, position = 0; first < values.size;) {
    const T* in = values.as<T>() + first;
    const double *mean = means.as<double>() + position, *deviation = deviations.as<double>() + position;
    const double* reciprocal = reciprocals.data() + position;
    const int64_t count = std::min({kBlockSize, means.size - position, values.size - first});
    uint32_t block[kBlockSize], differences = !are_normal;  // `out` may be the input, so it is written last.
    for (int64_t i = 0; i < count; ++i) {
      const double product = (in[i] - mean[i]) * reciprocal[i];
      block[i] = rounded_bits(product * kBelowOne);
      differences |= block[i] ^ rounded_bits(product * kAboveOne);
    }
    if (differences) {
      for (int64_t i = 0; i < count; ++i) block[i] = rounded_bits((in[i] - mean[i]) / deviation[i]);
    }
    for (int64_t i = 0; i < count; ++i) out[first + i] = flush_denormal(block[i]);
    first += count;
    position = position + count < means.size ? position + count : 0;
  }
}

#if defined(__x86_64__)
template <class T>
__attribute__((target("avx2"))) void scale_avx2(View values, View means, View deviations, uint32_t* out) {
  scale<T>(values, means, deviations, out);
}

template <class T>
__attribute__((target("avx512f"))) void scale_avx512(View values, View means, View deviations, uint32_t* out) {
  scale<T>(values, means, deviations, out);
}
#endif

template <class T>
void scale_fastest(View values, View means, View deviations, uint32_t* out) {
#if defined(__x86_64__)
  if (!portable_only.load(std::memory_order_relaxed)) {
    if (__builtin_cpu_supports("avx512f")) return scale_avx512<T>(values, means, deviations, out);
    if (__builtin_cpu_supports("avx2")) return scale_avx2<T>(values, means, deviations, out);
  }
#endif
  scale<T>(values, means, deviations, out);
}

}  // namespace

void standardize(View values, View nulls, View means, View deviations, View out) {
  if (values.width != 4 && values.width != 8) throw Fault{"the values must be floats or doubles"};
  if (nulls.data && nulls.size != values.size) throw Fault{"each value needs a flag"};
  if (means.width != 8 || deviations.width != 8 || means.size < 1 || means.size != deviations.size) {
    throw Fault{"each position needs a mean and a deviation"};
  }
  if (out.width != 4 || out.size != values.size) throw Fault{"each value needs room for a float"};
  uint32_t* const bits = const_cast<uint32_t*>(out.as<uint32_t>());
  DefaultFloatModes modes;
  (values.width == 4 ? scale_fastest<float> : scale_fastest<double>)(values, means, deviations, bits);
  const uint8_t* const flags = nulls.as<uint8_t>();
  for (int64_t i = 0; i < nulls.size; ++i) bits[i] = flags[i] ? 0 : bits[i];
}

}  // namespace seqrecords
