// The vector kernels, for AVX2 and for NEON.
//
// A "terminator" is the last byte of a varint: the only one whose top bit is clear. The others are "continuations".
#include "../kernels.h"

#if defined(__x86_64__)
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#endif

#ifdef VECTOR
#include <algorithm>
#include <numeric>

namespace seqrecords {
namespace {

// A writer has two steps for a value below 2^56. prepare() takes a word or a vector, and put() takes a prepared word.
struct ShiftWriter {
  // Moves each 7 of the low 56 bits into a byte of their own.
  template <class Words>
  VECTOR static Words split(Words value) {
    value = (value & 0x000000000FFFFFFF) | (value << 4 & 0x0FFFFFFF00000000);
    value = (value & 0x00003FFF00003FFF) | (value << 2 & 0x3FFF00003FFF0000);
    return value + (value & 0x3F803F803F803F80);
  }
  template <class Words>
  VECTOR static Words prepare(Words value) {
    return split(value);
  }
  VECTOR static uint8_t* put(uint8_t* pos, uint64_t groups) {
    const uint64_t unused_bits = leading_zeros(groups | 1) & 56;
    store<uint64_t>(pos - 8, groups << unused_bits | 0x0080808080808080);
    return pos - 8 + unused_bits / 8;
  }
};

#if defined(__x86_64__)
// Indexed by the number of leading zeros of a value: the pdep mask that spreads the value into a varint at the end of a
// 64-bit word, and the size of that varint.
struct DepositTable {
  uint64_t mask[65] = {}, size[65] = {};

  constexpr DepositTable() {
    for (int zeros = 8; zeros <= 64; ++zeros) {
      size[zeros] = zeros == 64 ? 1 : (70 - zeros) / 7;
      mask[zeros] = 0x7F7F7F7F7F7F7F7Fu << (64 - 8 * size[zeros]);
    }
  }
};
constexpr DepositTable kDeposit;

struct DepositWriter {
  VECTOR static uint64_t split(uint64_t value) { return _pdep_u64(value, 0x7F7F7F7F7F7F7F7F); }
  template <class Words>
  VECTOR static Words prepare(Words value) {
    return value;
  }
  VECTOR static uint8_t* put(uint8_t* pos, uint64_t value) {
    const uint64_t zeros = leading_zeros(value);
    store<uint64_t>(pos - 8, _pdep_u64(value, kDeposit.mask[zeros]) | 0x0080808080808080);
    return pos - kDeposit.size[zeros];
  }
};
#endif

template <class Writer>
VECTOR inline uint8_t* put_one_varint(uint8_t* pos, uint64_t value) {
  const uint64_t zeros = leading_zeros(value);
  if (__builtin_expect(zeros >= 8, 1)) return Writer::put(pos, Writer::prepare(value));
  const bool ten_bytes = zeros == 0;
  store<uint16_t>(pos - 2, ten_bytes ? 0x180 | value >> 56 : value >> 56 << 8);
  pos -= 9 + ten_bytes;
  store<uint64_t>(pos, Writer::split(value) | 0x8080808080808080);
  return pos;
}

VECTOR inline FloatBits to_float32_bits(U64s doubles) {
  const FloatBits bits = doubles_to_floats(doubles);
  return bits & ~(FloatBits((bits & 0x7F800000) == 0) >> 1);
}

template <class Integer>
struct Integers {
  using Value = Integer;
  static uint64_t one(int64_t value) { return value; }
  VECTOR static U64s many(U64s values) { return values; }
};

struct Residuals {
  using Value = double;
  static uint64_t one(double value) { return residual(value); }
  VECTOR static U64s many(U64s doubles) { return doubles ^ floats_to_doubles(to_float32_bits(doubles)); }
};

template <class Numbers, class Writer>
VECTOR uint8_t* put_each_varint(uint8_t* pos, const typename Numbers::Value* values, int64_t begin, int64_t end) {
  while (end > begin) pos = put_one_varint<Writer>(pos, Numbers::one(values[--end]));
  return pos;
}

// Prepares many numbers with vectors, and then writes them one at a time.
template <class Numbers, class Writer>
VECTOR uint8_t* put_many_varints(uint8_t* pos, const typename Numbers::Value* values, int64_t begin, int64_t end) {
  constexpr int64_t kMaxCount = 128;
  while (end - begin >= 4) {
    alignas(32) uint64_t prepared[kMaxCount];
    const int64_t count = std::min(kMaxCount, (end - begin) & ~int64_t{3});
    end -= count;
    U64s all_bits = {};
    for (int64_t i = count - kLanes; i >= 0; i -= kLanes) {
      const U64s numbers = Numbers::many(load_vector(values + end + i));
      store_vector(prepared + i, Writer::prepare(numbers));
      all_bits |= numbers;
    }
    if (any_bit(all_bits >> 56)) {
      pos = put_each_varint<Numbers, Writer>(pos, values, end, end + count);
      continue;
    }
    for (int64_t i = count; i > 0; i -= 4) {
      __builtin_prefetch(pos - 512, 1);
      for (int back = 1; back <= 4; ++back) pos = Writer::put(pos, prepared[i - back]);
    }
  }
  return put_each_varint<Numbers, Writer>(pos, values, begin, end);
}

// Writes the lanes from `first` on. All lanes are below 2^28, so two neighbours fit one word, which is written at once.
VECTOR inline uint8_t* put_short_varints(uint8_t* pos, U32s values, int first) {
  typedef int32_t I32s __attribute__((vector_size(sizeof(U32s))));
  I32s lanes;
  for (int lane = 0; lane < 2 * kLanes; ++lane) lanes[lane] = lane;
  const I32s is_skipped = lanes < first, numbers = I32s(values);
  const I32s unused_bytes = -((numbers < 1 << 7) + (numbers < 1 << 14) + (numbers < 1 << 21));
  const U32s unused_bits = U32s(unused_bytes) * 8;
  U32s groups = (values & 0x3FFF) | (values << 2 & 0x3FFF0000);
  groups += groups & 0x3F803F80;
  // Each varint ends where its lane ends. The first of a pair then moves up to the second.
  const U64s varints = U64s((groups | 0x00808080 >> unused_bits) << unused_bits);
  const U64s pairs = (varints & 0xFFFFFFFF00000000) | (varints & 0xFFFFFFFF) << (U64s(unused_bits) >> 32);
  alignas(32) uint64_t words[kLanes];
  alignas(32) uint32_t sizes[2 * kLanes];
  const U64s each_size = U64s((4 - unused_bytes) & ~is_skipped);
  store_vector(words, pairs);
  store_vector(sizes, each_size + (each_size >> 32));
  asm("" : "+m"(words), "+m"(sizes));  // Loading a lane from memory is faster than extracting it.
  for (int pair = kLanes - 1; pair >= 0; --pair) {
    store(pos - 8, words[pair]);
    pos -= sizes[2 * pair];
  }
  return pos;
}

// Writes small integers, such as tokens and ids, with vectors. It leaves the rest to `put_rest` at the first large one.
template <class Value, auto put_rest>
VECTOR __attribute__((noinline)) uint8_t* put_small_integers(uint8_t* pos, const Value* values, int64_t begin,
                                                             int64_t end) {
  constexpr int kCount = 2 * kLanes;
  typedef Value Values __attribute__((vector_size(kCount * sizeof(Value))));
  for (; end > begin && end >= kCount; end -= kCount) {  // The last iteration may also read values before `begin`.
    __builtin_prefetch(values + end - 256);
    __builtin_prefetch(pos - 512, 1);
    const U64s all_bits = load_vector(values + end - kCount) | load_vector(values + end - sizeof(U64s) / sizeof(Value));
    if (any_bit(all_bits & (sizeof(Value) == 4 ? 0xF0000000F0000000 : 0xFFFFFFFFF0000000))) break;
    Values wide;
    std::memcpy(&wide, values + end - kCount, sizeof wide);
    pos = put_short_varints(pos, __builtin_convertvector(wide, U32s), std::max<int64_t>(begin + kCount - end, 0));
  }
  return end > begin ? put_rest(pos, values, begin, end) : pos;
}

template <class Value, auto put_any>
VECTOR uint8_t* put_integers(uint8_t* pos, const Value* values, int64_t begin, int64_t end) {
  if (end - begin < 3) return put_any(pos, values, begin, end);
  return put_small_integers<Value, put_any>(pos, values, begin, end);
}

VECTOR uint8_t* put_as_float32(uint8_t* pos, const double* values, int64_t begin, int64_t end) {
  uint8_t* const start = pos - 4 * (end - begin);
  // The last iteration may also convert values before `begin`. That is harmless: their results go before `start`, where
  // nothing is written yet.
  for (; end > begin && end >= 16; end -= 16, pos -= 64) {
    __builtin_prefetch(values + end - 256);
    __builtin_prefetch(values + end - 264);
    for (int i = kLanes; i <= 16; i += kLanes) store(pos - 4 * i, to_float32_bits(load_vector(values + end - i)));
  }
  for (; end > begin; pos -= 4) store(pos - 4, seqrecords::to_float32_bits(values[--end]));
  return start;
}

// Reads 64 flags at a time, so it may also read flags before `begin`. Those are masked out.
template <class Writer>
VECTOR uint8_t* put_positions(uint8_t* pos, const uint8_t* flags, int64_t begin, int64_t end) {
  for (; end > begin && end >= 64; end -= 64) {
    const uint64_t in_range = ~uint64_t{0} << std::max<int64_t>(64 - (end - begin), 0);
    for (uint64_t set_bits = bit_of_each_byte<0>(flags + end - 64) & in_range; set_bits;) {
      const int64_t zeros = leading_zeros(set_bits);
      pos = put_one_varint<Writer>(pos, end - 1 - zeros - begin);
      set_bits ^= uint64_t{1} << 63 >> zeros;
    }
  }
  return put_positions_scalar(pos, flags, begin, end);
}

// Returns a mask of the first `count` of 64 bits.
VECTOR inline uint64_t first_bits(size_t count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0}; }

VECTOR size_t count_varints(const uint8_t* data, size_t size, int64_t* ends, size_t count, int64_t first) {
  struct Chunk {
    uint64_t terminators;    // A bit mask of the terminators in these 64 bytes.
    uint64_t values_before;  // How many values come before this chunk.
  };
  const Buffer scratch((size / 64 + 1) * sizeof(Chunk));
  Chunk* chunks = scratch.as<Chunk>();
  uint64_t total = 0;
  for (size_t pos = 0; pos <= size; pos += 64) {
    const uint64_t terminators = ~bit_of_each_byte<7>(data + pos) & first_bits(size - pos);
    chunks[pos / 64] = {terminators, first + total};
    total += __builtin_popcountll(terminators);
  }
  // A fast path for scalars, which are common. If there are as many varints as Features and no Feature is empty, each
  // Feature has exactly one value.
  uint64_t not_scalars = total + 1 != count || ends[0];
  for (size_t i = not_scalars ? count : 1; i < count; ++i) not_scalars |= ends[i] == ends[i - 1];
  if (!not_scalars) std::iota(ends, ends + count, first);
  for (size_t i = 0; i < count && not_scalars; ++i) {
    const uint64_t end = ends[i];
    ends[i] =
        chunks[end / 64].values_before + __builtin_popcountll(chunks[end / 64].terminators & first_bits(end % 64));
  }
  return total;
}

// Where the decoded varints go. A write may be followed by one that overwrites some of its lanes.
struct IntegerOutput {
  uint64_t* values;
  VECTOR void write(size_t index, U64s numbers) const { store_vector(values + index, numbers); }
};

struct DoubleOutput {
  const float* rounded;
  double* values;
  VECTOR void write(size_t index, U64s residuals) const {
    store_vector(values + index, residuals ^ floats_to_doubles(load<FloatBits>(rounded + index)));
  }
};

// For each bit mask of the varints that start in eight bytes: the indices of the first four bytes of each varint.
struct ByteIndices {
  alignas(32) uint32_t lanes[256][8] = {};

  constexpr ByteIndices() {
    for (int starts = 0; starts < 256; ++starts) {
      for (int byte = 0, lane = 0; byte < 8; ++byte) {
        if (starts >> byte & 1) lanes[starts][lane++] = 0x03020100 + 0x01010101 * byte;
      }
    }
  }
};
constexpr ByteIndices kByteIndices;

// Each lane starts with a varint. Clears the bytes after its terminator, and the top bit of the others.
template <class Lanes>
VECTOR inline U32s keep_groups(Lanes bytes) {
  const Lanes top_bits = Lanes(U32s{} + 0x80808080), groups = bytes & ~top_bits;
  return U32s(groups & ((~bytes & top_bits) - 1));
}

// Returns the value of the first eight bytes of the varint at the start of each lane.
VECTOR inline U64s decode_words(U64s words) {
  const U64s halves = U64s(join_bytes(keep_groups(words)));
  return (halves & 0xFFFFFFFF) | halves >> 32 << 28;
}

// Decodes the varints that start in the 64 bytes at `pos`, which are marked in `starts`. None is over four bytes long.
template <class Output>
VECTOR inline void get_short_varints(const uint8_t* pos, uint64_t starts, Output out, size_t index) {
  for (; starts; pos += 8, index += __builtin_popcount(starts & 255), starts >>= 8) {
    for (int lane = 0; lane < 8; lane += 2 * kLanes) {
      const U32s indices = U32s(load_vector(kByteIndices.lanes[starts & 255] + lane));
      const U32s values = join_bytes(keep_groups(pick_bytes(pos, indices)));
      out.write(index + lane, widen_first_half(values));
      out.write(index + lane + kLanes, widen_second_half(values));
    }
  }
}

// Like get_short_varints(), for varints of up to eight bytes, or with `kTenBytes` of up to ten.
template <bool kTenBytes, class Output>
VECTOR inline void get_long_varints(const uint8_t* pos, uint64_t starts, Output out, size_t index) {
  for (; starts; index += kLanes) {
    uint64_t offsets[kLanes];
    for (int lane = 0; lane < kLanes; ++lane, starts &= starts - 1) offsets[lane] = trailing_zeros(starts);
    const U64s words = load_lanes(pos, offsets);
    U64s values = decode_words(words);
    if (kTenBytes) {
      const U64s is_longer = U64s((~words & 0x8080808080808080) == 0);
      values |= U64s(join_bytes(keep_groups(load_lanes(pos + 8, offsets)))) << 56 & is_longer;
    }
    out.write(index, values);
  }
}

// Finds where the varints of 64 bytes start before it decodes any. So no load has to wait for the varint before it.
template <class Output>
VECTOR inline int64_t get_varints_to(const uint8_t* data, size_t size, Output out) {
  size_t index = 0;
  uint64_t continuations = bit_of_each_byte<7>(data) & first_bits(size), starts_with_varint = 1;
  for (size_t pos = 0; pos < size; pos += 64) {
    const size_t remaining = size - pos;
    const uint64_t next = remaining > 64 ? bit_of_each_byte<7>(data + pos + 64) & first_bits(remaining - 64) : 0;
    const uint64_t starts = (~continuations << 1 | starts_with_varint) & first_bits(remaining);
    // A bit of runs_of_n is set if n continuations start at its byte.
    const unsigned __int128 runs_of_1 = static_cast<unsigned __int128>(next) << 64 | continuations,
                            runs_of_2 = runs_of_1 & runs_of_1 >> 1, runs_of_4 = runs_of_2 & runs_of_2 >> 2,
                            runs_of_8 = runs_of_4 & runs_of_4 >> 4, runs_of_10 = runs_of_8 & runs_of_2 >> 8;
    if (!uint64_t(runs_of_4)) {
      get_short_varints(data + pos, starts, out, index);
    } else if (!uint64_t(runs_of_8)) {
      get_long_varints<false>(data + pos, starts, out, index);
    } else if (!uint64_t(runs_of_10)) {
      get_long_varints<true>(data + pos, starts, out, index);
    } else {
      return -1;
    }
    index += __builtin_popcountll(starts);
    starts_with_varint = ~continuations >> 63;
    continuations = next;
  }
  return index;
}

VECTOR int64_t get_varints(const uint8_t* data, size_t size, uint64_t* values) {
  return get_varints_to(data, size, IntegerOutput{values});
}

VECTOR int64_t get_doubles(const uint8_t* data, size_t size, const float* rounded, double* values) {
  return get_varints_to(data, size, DoubleOutput{rounded, values});
}

VECTOR uint64_t narrow(const uint64_t* values, size_t count, int width, uint64_t min, void* out) {
  return narrow_inline(values, count, width, min, out);
}

template <class Writer, auto put_large_integers>
constexpr Kernels kKernels{put_integers<int64_t, put_large_integers>,
                           put_integers<int32_t, put_each_varint<Integers<int32_t>, Writer>>,
                           put_as_float32,
                           put_many_varints<Residuals, Writer>,
                           put_positions<Writer>,
                           count_varints,
                           get_varints,
                           get_doubles,
                           narrow};

}  // namespace

const Kernels* vector_kernels() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return nullptr;
  // AMD processors before Zen 3 run pdep in microcode, which is slower than shifts.
  const bool slow_deposit = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
  if (!slow_deposit) return &kKernels<DepositWriter, put_each_varint<Integers<int64_t>, DepositWriter>>;
#endif
  return &kKernels<ShiftWriter, put_many_varints<Integers<int64_t>, ShiftWriter>>;
}

}  // namespace seqrecords
#else
const seqrecords::Kernels* seqrecords::vector_kernels() { return nullptr; }
#endif
