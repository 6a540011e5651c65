// One loop, which the compiler vectorizes for each instruction set.
#include "standardize.h"

#include <algorithm>

#include "../cpu.h"
#include "../kernels.h"

namespace seqrecords {
namespace {

template <class T>
__attribute__((always_inline)) inline void scale(View values, View means, View deviations, uint32_t* __restrict out) {
  const double *mean = means.as<double>(), *deviation = deviations.as<double>();
  for (int64_t first = 0; first < values.size; first += means.size) {
    const T* in = values.as<T>() + first;
    const int64_t count = std::min(means.size, values.size - first);
    for (int64_t i = 0; i < count; ++i) out[first + i] = to_float32_bits((in[i] - mean[i]) / deviation[i]);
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

Buffer standardize(View values, View nulls, View means, View deviations) {
  if (values.width != 4 && values.width != 8) throw Fault{"the values must be floats or doubles"};
  if (nulls.data && nulls.size != values.size) throw Fault{"each value needs a flag"};
  if (means.width != 8 || deviations.width != 8 || means.size < 1 || means.size != deviations.size) {
    throw Fault{"each position needs a mean and a deviation"};
  }
  Buffer result(sizeof(float) * values.size);
  uint32_t* const __restrict out = result.as<uint32_t>();
  (values.width == 4 ? scale_fastest<float> : scale_fastest<double>)(values, means, deviations, out);
  const uint8_t* const flags = nulls.as<uint8_t>();
  for (int64_t i = 0; i < nulls.size; ++i) out[i] = flags[i] ? 0 : out[i];
  return result;
}

}  // namespace seqrecords
