// The operations of vector/kernels.cc for x86-64 processors with AVX2. neon.h has the same ones.
#pragma once

#include <immintrin.h>

#include "../buffer.h"

#define VECTOR __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt")))

namespace seqrecords {

constexpr int kLanes = 4;  // Of 64 bits.
typedef uint64_t U64s __attribute__((vector_size(32)));
typedef uint32_t U32s __attribute__((vector_size(32)));

// Both return 64 for 0.
VECTOR inline uint64_t trailing_zeros(uint64_t bits) { return _tzcnt_u64(bits); }
VECTOR inline uint64_t leading_zeros(uint64_t bits) { return _lzcnt_u64(bits); }

VECTOR inline U64s load_vector(const void* pos) { return U64s(_mm256_loadu_si256(static_cast<const __m256i*>(pos))); }

VECTOR inline void store_vector(void* pos, U64s vector) {
  _mm256_storeu_si256(static_cast<__m256i*>(pos), __m256i(vector));
}

// Loads each lane from its own offset.
VECTOR inline U64s load_lanes(const uint8_t* base, const uint64_t (&offsets)[kLanes]) {
  __m256i words[kLanes];
  for (int i = 0; i < kLanes; ++i) words[i] = _mm256_set1_epi64x(load<int64_t>(base + offsets[i]));
  return U64s(_mm256_blend_epi32(_mm256_blend_epi32(words[0], words[1], 0x0C),
                                 _mm256_blend_epi32(words[2], words[3], 0xC0), 0xF0));
}

// Returns bit number `kBit` of each of the 64 bytes at `pos`.
template <int kBit>
VECTOR inline uint64_t bit_of_each_byte(const uint8_t* pos) {
  const uint32_t low = _mm256_movemask_epi8(__m256i(load_vector(pos) << (7 - kBit)));
  const uint32_t high = _mm256_movemask_epi8(__m256i(load_vector(pos + 32) << (7 - kBit)));
  return uint64_t{high} << 32 | low;
}

// Each byte of `indices` selects one of the 16 bytes at `pos`.
VECTOR inline U32s pick_bytes(const uint8_t* pos, U32s indices) {
  return U32s(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(pos)), __m256i(indices)));
}

// Joins the four 7-bit bytes of each lane into one 28-bit number.
VECTOR inline U32s join_bytes(U32s bytes) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi16(int16_t(0x8001)), __m256i(bytes));
  return U32s(_mm256_madd_epi16(pairs, _mm256_set1_epi32(0x40000001)));
}

VECTOR inline U64s widen_first_half(U32s lanes) {
  return U64s(_mm256_cvtepu32_epi64(_mm256_castsi256_si128(__m256i(lanes))));
}

VECTOR inline U64s widen_second_half(U32s lanes) {
  return U64s(_mm256_cvtepu32_epi64(_mm256_extracti128_si256(__m256i(lanes), 1)));
}

VECTOR inline bool any_bit(U64s vector) { return !_mm256_testz_si256(__m256i(vector), __m256i(vector)); }

typedef uint32_t FloatBits __attribute__((vector_size(16)));  // One float32 for each lane.

VECTOR inline FloatBits doubles_to_floats(U64s doubles) { return FloatBits(_mm256_cvtpd_ps(__m256d(doubles))); }
VECTOR inline U64s floats_to_doubles(FloatBits floats) { return U64s(_mm256_cvtps_pd(__m128(floats))); }

}  // namespace seqrecords
