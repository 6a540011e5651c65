// The operations of vector/kernels.cc for 64-bit Arm processors, which all have NEON. avx2.h describes them.
#pragma once

#include <arm_neon.h>

#include "../buffer.h"

#define VECTOR

namespace seqrecords {

constexpr int kLanes = 2;
typedef uint64_t U64s __attribute__((vector_size(16)));
typedef uint32_t U32s __attribute__((vector_size(16)));

inline uint64_t trailing_zeros(uint64_t bits) { return bits ? __builtin_ctzll(bits) : 64; }
inline uint64_t leading_zeros(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }

inline U64s load_vector(const void* pos) { return load<U64s>(pos); }
inline void store_vector(void* pos, U64s vector) { store(pos, vector); }

inline U64s load_lanes(const uint8_t* base, const uint64_t (&offsets)[kLanes]) {
  return U64s{load<uint64_t>(base + offsets[0]), load<uint64_t>(base + offsets[1])};
}

// Each byte whose bit is set gets a weight from 1 to 128, and three rounds of pairwise sums add up eight such bytes.
template <int kBit>
inline uint64_t bit_of_each_byte(const uint8_t* pos) {
  const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  const auto weigh = [&](int offset) {
    return vandq_u8(vtstq_u8(vld1q_u8(pos + offset), vdupq_n_u8(1 << kBit)), weights);
  };
  const uint8x16_t sums = vpaddq_u8(vpaddq_u8(weigh(0), weigh(16)), vpaddq_u8(weigh(32), weigh(48)));
  return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

inline U32s pick_bytes(const uint8_t* pos, U32s indices) {
  return U32s(vqtbl1q_u8(vld1q_u8(pos), uint8x16_t(indices)));
}

inline U32s join_bytes(U32s bytes) {
  const uint32x4_t pairs = uint32x4_t(vsliq_n_u16(uint16x8_t(bytes), vshrq_n_u16(uint16x8_t(bytes), 8), 7));
  return U32s(vsliq_n_u32(pairs, vshrq_n_u32(pairs, 16), 14));
}

inline U64s widen_first_half(U32s lanes) { return U64s(vmovl_u32(vget_low_u32(uint32x4_t(lanes)))); }
inline U64s widen_second_half(U32s lanes) { return U64s(vmovl_high_u32(uint32x4_t(lanes))); }

inline bool any_bit(U64s vector) { return vector[0] | vector[1]; }

typedef uint32_t FloatBits __attribute__((vector_size(8)));

inline FloatBits doubles_to_floats(U64s doubles) { return FloatBits(vcvt_f32_f64(float64x2_t(doubles))); }
inline U64s floats_to_doubles(FloatBits floats) { return U64s(vcvt_f64_f32(float32x2_t(floats))); }

}  // namespace seqrecords
