// One loop, which the compiler vectorizes for each instruction set.
#include "standardize.h"

#include <algorithm>

#include "../cpu.h"
#include "../kernels.h"

namespace seqrecords {
namespace {

template <class T>
__attribute__((always_inline)) inline void scale(View values, View means, View deviations, uint32_t* out) {
  const double *mean = means.as<double>(), *deviation = deviations.as<double>();
  // The results go through `block`, because the compiler would not vectorize a loop whose output may be its input.
  constexpr int64_t kBlockSize = 512;
  uint32_t block[kBlockSize];
  for (int64_t first = 0; first < values.size;) {
    const T* in = values.as<T>() + first;
    const int64_t position = first % means.size;
    const int64_t count = std::min({kBlockSize, means.size - position, values.size - first});
    for (int64_t i = 0; i < count; ++i)
      block[i] = to_float32_bits((in[i] - mean[position + i]) / deviation[position + i]);
    std::memcpy(out + first, block, sizeof(float) * count);
    first += count;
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
  (values.width == 4 ? scale_fastest<float> : scale_fastest<double>)(values, means, deviations, bits);
  const uint8_t* const flags = nulls.as<uint8_t>();
  for (int64_t i = 0; i < nulls.size; ++i) bits[i] = flags[i] ? 0 : bits[i];
}

}  // namespace seqrecords
