// The portable kernels, and the run-time choice between them and the SIMD kernels.
#include "kernels.h"

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "cpu.h"

namespace seqrecords {
namespace {

// Like put_varint, but values below 2^56 need no branch on their length, which the processor cannot predict.
inline uint8_t* put_varint_fast(uint8_t* pos, uint64_t value) {
  if (value >> 56) return put_varint(pos, value);
  const int size = (70 - __builtin_clzll(value | 1)) / 7;
  value = (value & 0x000000000FFFFFFF) | (value << 4 & 0x0FFFFFFF00000000);
  value = (value & 0x00003FFF00003FFF) | (value << 2 & 0x3FFF00003FFF0000);
  value = (value & 0x007F007F007F007F) | (value << 1 & 0x7F007F007F007F00);
  store<uint64_t>(pos - 8, value << (64 - 8 * size) | 0x0080808080808080);
  return pos - size;
}

template <class Value>
uint8_t* put_varints(uint8_t* pos, const Value* values, int64_t begin, int64_t end) {
  while (end > begin) pos = put_varint_fast(pos, values[--end]);
  return pos;
}

uint8_t* put_as_float32(uint8_t* pos, const double* values, int64_t begin, int64_t end) {
  pos -= 4 * (end - begin);
  for (int64_t i = begin; i < end; ++i) store(pos + 4 * (i - begin), to_float32_bits(values[i]));
  return pos;
}

uint8_t* put_residuals(uint8_t* pos, const double* values, int64_t begin, int64_t end) {
  while (end > begin) pos = put_varint_fast(pos, residual(values[--end]));
  return pos;
}

uint8_t* put_positions(uint8_t* pos, const uint8_t* flags, int64_t begin, int64_t end) {
  for (; end - begin >= 8; end -= 8) {
    for (uint64_t word = load<uint64_t>(flags + end - 8) & 0x0101010101010101; word;) {
      const int bit = 63 - __builtin_clzll(word);
      pos = put_varint_fast(pos, end - 8 + bit / 8 - begin);
      word ^= uint64_t{1} << bit;
    }
  }
  return put_positions_scalar(pos, flags, begin, end);
}

template <class T>
void copy_zeroing_nulls(T* __restrict to, const void* __restrict from, const uint8_t* __restrict flags, int64_t count) {
  // The mask has all bits set for a flag of 0, and none for a flag of 1.
  for (int64_t i = 0; i < count; ++i) {
    to[i] = load<T>(static_cast<const uint8_t*>(from) + i * sizeof(T)) & T(int8_t(flags[i] - 1));
  }
}

template <class T>
Buffer widen_offsets_from(const uint8_t* __restrict from, int64_t count, const uint8_t* __restrict flags) {
  using Bits = std::make_unsigned_t<T>;
  const auto offset_at = [&](int64_t i) { return load<Bits>(from + i * sizeof(T)); };
  Bits null_has_elements = 0;
  for (int64_t i = 0; flags && i < count - 1; ++i) {
    null_has_elements |= (offset_at(i + 1) ^ offset_at(i)) & -Bits(flags[i]);
  }
  if (null_has_elements) return {};
  Buffer out(8 * count);
  int64_t* __restrict to = out.as<int64_t>();
  for (int64_t i = 0, first = offset_at(0); i < count; ++i) to[i] = T(offset_at(i) - Bits(first));
  return out;
}

size_t count_varints(const uint8_t* data, size_t, int64_t* ends, size_t count, int64_t first) {
  // A terminator is the last byte of a varint: the only one whose top bit is clear.
  const auto count_terminators = [](uint64_t word) {
    return (~word >> 7 & 0x0101010101010101) * 0x0101010101010101 >> 56;
  };
  size_t total = 0, pos = 0;  // The varints that end before `pos`, which is a multiple of eight.
  for (size_t i = 0; i < count; ++i) {
    for (; pos + 8 <= size_t(ends[i]); pos += 8) total += count_terminators(load<uint64_t>(data + pos));
    ends[i] = first + total + count_terminators(load<uint64_t>(data + pos) | ~uint64_t{0} << 8 * (ends[i] - pos));
  }
  return ends[count - 1] - first;
}

template <class Write>
int64_t for_each_varint(const uint8_t* data, size_t size, Write write) {
  int64_t count = 0;
  for (size_t pos = 0; pos < size; ++count) {
    uint64_t word = load<uint64_t>(data + pos), high_bits = 0;
    if (const uint64_t terminators = ~word & 0x8080808080808080) {
      word &= terminators - 1;  // Of the later bytes, this keeps only top bits that are clear.
      pos += __builtin_ctzll(terminators) / 8 + 1;
    } else {
      const bool ten_bytes = data[pos + 8] >> 7;
      high_bits = uint64_t((data[pos + 8] & 0x7F) | (data[pos + 9] & ten_bytes) << 7) << 56;
      pos += 9 + ten_bytes;
      if (data[pos - 1] >> 7) return -1;
    }
    word = (word & 0x007F007F007F007F) | (word >> 1 & 0x3F803F803F803F80);
    word = (word & 0x00003FFF00003FFF) | (word >> 2 & 0x0FFFC0000FFFC000);
    write(count, (word & 0x000000000FFFFFFF) | (word >> 4 & 0x00FFFFFFF0000000) | high_bits);
  }
  return count;
}

int64_t get_varints(const uint8_t* data, size_t size, uint64_t* values) {
  return for_each_varint(data, size, [=](int64_t i, uint64_t value) { values[i] = value; });
}

int64_t get_doubles(const uint8_t* data, size_t size, const float* rounded, double* values) {
  return for_each_varint(data, size, [=](int64_t i, uint64_t residual) {
    const double widened = rounded[i];
    store(values + i, load<uint64_t>(&widened) ^ residual);
  });
}

uint64_t narrow(const uint64_t* values, size_t count, int width, uint64_t min, void* out) {
  return narrow_inline(values, count, width, min, out);
}

}  // namespace

Buffer zero_nulls(const void* values, const uint8_t* flags, int64_t count, int width) {
  Buffer out(count * width);
  if (width == 1) copy_zeroing_nulls(out.as<int8_t>(), values, flags, count);
  if (width == 2) copy_zeroing_nulls(out.as<int16_t>(), values, flags, count);
  if (width == 4) copy_zeroing_nulls(out.as<int32_t>(), values, flags, count);
  if (width == 8) copy_zeroing_nulls(out.as<int64_t>(), values, flags, count);
  return out;
}

Buffer widen_offsets(const void* offsets, int64_t count, int width, const uint8_t* flags) {
  return (width == 4 ? widen_offsets_from<int32_t> : widen_offsets_from<int64_t>)(static_cast<const uint8_t*>(offsets),
                                                                                  count, flags);
}

Buffer cut_offsets(const int64_t* offsets, const std::vector<int64_t>& edges) {
  Buffer out(edges.empty() ? 0 : 8 * (edges.back() + edges.size() - 1));
  for (size_t piece = 0; piece + 1 < edges.size(); ++piece) {
    int64_t* __restrict to = out.as<int64_t>() + piece;
    const int64_t first = offsets[edges[piece]], last = edges[piece + 1];
    for (int64_t i = edges[piece]; i <= last; ++i) to[i] = offsets[i] - first;
  }
  return out;
}

Buffer copy_records(const uint64_t* addresses, const int64_t* lengths, size_t count) {
  size_t total = 0;
  for (size_t i = 0; i < count; ++i) total += std::max<int64_t>(lengths[i], 0);
  Buffer out(total);
  uint8_t* pos = out.data();
  for (size_t i = 0; i < count; ++i) {
    if (lengths[i] <= 0) continue;
    std::memcpy(pos, reinterpret_cast<const void*>(addresses[i]), lengths[i]);
    pos += lengths[i];
  }
  return out;
}

void take_turns(const int64_t* weights, int64_t* credits, size_t sources, uint16_t* turns, size_t count) {
  const int64_t total = std::accumulate(weights, weights + sources, int64_t{0});
  const int64_t margin = total / std::max<int64_t>(2 * sources - 2, 1);
  for (size_t row = 0; row < count; ++row) {
    // Among the sources with enough credit, choose the one whose credit would reach its limit first.
    size_t chosen = 0;
    int64_t chosen_room = 1, chosen_weight = 0;  // Any source is sooner than this.
    for (size_t i = 0; i < sources; ++i) {
      credits[i] += weights[i];
      const int64_t room = total - margin - credits[i];
      if (credits[i] >= margin && __int128{room} * chosen_weight < __int128{chosen_room} * weights[i]) {
        chosen = i;
        chosen_room = room;
        chosen_weight = weights[i];
      }
    }
    credits[chosen] -= total;
    turns[row] = uint16_t(chosen);
  }
}

const Kernels& kernels() {
  static const Kernels portable{put_varints,   put_varints, put_as_float32, put_residuals, put_positions,
                                count_varints, get_varints, get_doubles,    narrow};
  static const Kernels* const vector = vector_kernels();
  return vector && !portable_only ? *vector : portable;
}

}  // namespace seqrecords
