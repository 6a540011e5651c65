// The inner loops that process every number. Those in Kernels have a portable and a SIMD version.
#pragma once

#include <vector>

#include "buffer.h"

namespace seqrecords {

constexpr size_t kVarintPadding = 2 * kPadding;

// The put functions encode the items [begin, end) backwards: the output ends at `pos`, and they return its start. They
// may overwrite up to kPadding bytes before that start.
struct Kernels {
  uint8_t* (*put_varints)(uint8_t* pos, const int64_t* values, int64_t begin, int64_t end);
  uint8_t* (*put_int32s)(uint8_t* pos, const int32_t* values, int64_t begin, int64_t end);
  uint8_t* (*put_as_float32)(uint8_t* pos, const double* values, int64_t begin, int64_t end);
  uint8_t* (*put_residuals)(uint8_t* pos, const double* values, int64_t begin, int64_t end);
  // Writes the positions of the flags that are set, relative to `begin`, as varints.
  uint8_t* (*put_positions)(uint8_t* pos, const uint8_t* flags, int64_t begin, int64_t end);

  // The following functions take `size` bytes of complete varints, and may read up to kVarintPadding bytes after them.

  // Returns the number of varints. Also converts the `count` byte offsets in `ends` into indexes, which count from
  // `first`. The offsets must not decrease, each must be at a varint boundary, and the last must be `size`.
  size_t (*count_varints)(const uint8_t* data, size_t size, int64_t* ends, size_t count, int64_t first);
  // Decodes the varints, and returns their number, or -1 if one is longer than ten bytes. It may overwrite kPadding
  // bytes after the values.
  int64_t (*get_varints)(const uint8_t* data, size_t size, uint64_t* values);
  // Like get_varints for residuals, but it writes the doubles that have these residuals and the `rounded` values.
  int64_t (*get_doubles)(const uint8_t* data, size_t size, const float* rounded, double* values);

  // Writes the low `width` bytes of each value. Returns all the bits that are set in any `value - min`.
  uint64_t (*narrow)(const uint64_t* values, size_t count, int width, uint64_t min, void* out);
};

const Kernels& kernels();
const Kernels* vector_kernels();  // Returns null if this processor cannot use the SIMD kernels.

inline uint32_t flush_denormal(uint32_t bits) { return bits & 0x7F800000u ? bits : bits & 0x80000000u; }

// Rounds to float32, and flushes denormals to a signed zero. This is f(x) in docs/format.md.
inline uint32_t to_float32_bits(double value) {
  const float rounded = static_cast<float>(value);
  return flush_denormal(load<uint32_t>(&rounded));
}

// Returns the #exact value of a double: the bits in which it differs from its float32 version.
inline uint64_t residual(double value) {
  const uint32_t bits = to_float32_bits(value);
  const double widened = load<float>(&bits);
  return load<uint64_t>(&value) ^ load<uint64_t>(&widened);
}

inline uint8_t* put_varint(uint8_t* pos, uint64_t value) {
  const int size = (70 - __builtin_clzll(value | 1)) / 7;
  pos -= size;
  for (int i = 0; i < size - 1; ++i, value >>= 7) pos[i] = static_cast<uint8_t>(value | 0x80);
  pos[size - 1] = static_cast<uint8_t>(value);
  return pos;
}

inline uint8_t* put_positions_scalar(uint8_t* pos, const uint8_t* flags, int64_t begin, int64_t end) {
  while (end-- > begin) {
    if (flags[end]) pos = put_varint(pos, end - begin);
  }
  return pos;
}

template <class T>
__attribute__((always_inline)) inline uint64_t narrow_to(const uint64_t* __restrict values, size_t count, uint64_t min,
                                                         T* __restrict out) {
  uint64_t bits = 0;
  for (size_t i = 0; i < count; ++i) {
    bits |= values[i] - min;
    out[i] = T(values[i]);
  }
  return bits;
}

// Kernels::narrow. The compiler vectorizes it with the instructions that its caller may use.
__attribute__((always_inline)) inline uint64_t narrow_inline(const uint64_t* values, size_t count, int width,
                                                             uint64_t min, void* out) {
  if (width == 1) return narrow_to(values, count, min, static_cast<uint8_t*>(out));
  if (width == 2) return narrow_to(values, count, min, static_cast<uint16_t*>(out));
  if (width == 4) return narrow_to(values, count, min, static_cast<uint32_t*>(out));
  return narrow_to(values, count, min, static_cast<uint64_t*>(out));
}

// Copies `count` numbers of `width` bytes, and replaces each one whose null flag is set with zero.
Buffer zero_nulls(const void* values, const uint8_t* flags, int64_t count, int width);

// Converts `count` offsets of `width` bytes to int64 offsets that start at 0. Returns an unallocated Buffer if an entry
// whose null flag is set has elements.
Buffer widen_offsets(const void* offsets, int64_t count, int width, const uint8_t* flags);

// Cuts `offsets` into pieces: piece i is offsets[edges[i]] to offsets[edges[i + 1]] inclusive, shifted to start at 0.
// Returns the pieces concatenated.
Buffer cut_offsets(const int64_t* offsets, const std::vector<int64_t>& edges);

// Copies records into one buffer, without gaps. A record with a negative length has no bytes.
Buffer copy_records(const uint64_t* addresses, const int64_t* lengths, size_t count);

// Chooses the source of each of the next `count` rows of a mix, as docs/orders.md describes, and updates `credits`.
// A source's credit is its weight times the rows so far, minus the sum of all weights times its own rows so far.
void take_turns(const int64_t* weights, int64_t* credits, size_t sources, uint16_t* turns, size_t count);

}  // namespace seqrecords
