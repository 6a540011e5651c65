// The kernels for x86-64 processors with AVX2 and fast BMI2 instructions.
//
// A "terminator" is the last byte of a varint: the only one whose top bit is clear.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>
#include <numeric>

#define AVX2 __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt")))

namespace seqrecords {
namespace {

struct Tables {
  // Indexed by the number of leading zeros of a value: the pdep mask that spreads the value into a varint at the end of
  // a 64-bit word, and the size of that varint.
  uint64_t deposit[65] = {};
  uint64_t size[65] = {};
  // Indexed by the size of a varint: the pext mask that extracts its value from a 64-bit word that starts with it.
  uint64_t extract[9] = {};
  // Indexed by the bit mask of the terminators in the last 8 of 16 bytes: a shuffle that fills one 32-bit lane for each
  // terminator, with the four bytes that end at that terminator.
  alignas(32) uint32_t shuffle[256][8] = {};

  constexpr Tables() {
    for (int zeros = 8; zeros <= 64; ++zeros) {
      size[zeros] = zeros == 64 ? 1 : (70 - zeros) / 7;
      deposit[zeros] = 0x7F7F7F7F7F7F7F7Fu << (64 - 8 * size[zeros]);
    }
    for (int bytes = 1; bytes <= 8; ++bytes) extract[bytes] = 0x7F7F7F7F7F7F7F7Fu >> (64 - 8 * bytes);
    for (int terminators = 0; terminators < 256; ++terminators) {
      for (int byte = 0, lane = 0; byte < 8; ++byte) {
        if (terminators >> byte & 1) shuffle[terminators][lane++] = 0x08070605 + 0x01010101 * byte;
      }
    }
  }
};
constexpr Tables tables;

// Writes a varint of up to eight bytes. `value` must be below 2^56.
AVX2 inline uint8_t* put_short_varint(uint8_t* pos, uint64_t value) {
  const uint64_t zeros = _lzcnt_u64(value);
  store<uint64_t>(pos - 8, _pdep_u64(value, tables.deposit[zeros]) | 0x0080808080808080);
  return pos - tables.size[zeros];
}

AVX2 inline uint8_t* put_varint_fast(uint8_t* pos, uint64_t value) {
  const uint64_t zeros = _lzcnt_u64(value);
  if (__builtin_expect(zeros < 8, 0)) {
    const bool ten_bytes = zeros == 0;
    store<uint16_t>(pos - 2, ten_bytes ? 0x180 | value >> 56 : value >> 56 << 8);
    pos -= 9 + ten_bytes;
    store<uint64_t>(pos, _pdep_u64(value, 0x7F7F7F7F7F7F7F7F) | 0x8080808080808080);
    return pos;
  }
  return put_short_varint(pos, value);
}

AVX2 uint8_t* put_varints(uint8_t* pos, const int64_t* values, int64_t begin, int64_t end) {
  while (end > begin) pos = put_varint_fast(pos, values[--end]);
  return pos;
}

AVX2 inline __m128 to_float32_x4(__m256d values) {
  const __m128i bits = _mm_castps_si128(_mm256_cvtpd_ps(values));
  const __m128i zero_or_denormal =
      _mm_cmpeq_epi32(_mm_and_si128(bits, _mm_set1_epi32(0x7F800000)), _mm_setzero_si128());
  return _mm_castsi128_ps(_mm_andnot_si128(_mm_srli_epi32(zero_or_denormal, 1), bits));
}

AVX2 uint8_t* put_as_float32(uint8_t* pos, const double* values, int64_t begin, int64_t end) {
  uint8_t* const start = pos - 4 * (end - begin);
  // The last iteration may also convert values before `begin`. That is harmless: their results go before `start`, where
  // nothing is written yet.
  for (; end > begin && end >= 16; end -= 16, pos -= 64) {
    __builtin_prefetch(values + end - 256);
    __builtin_prefetch(values + end - 264);
    for (int i = 1; i <= 4; ++i) store(pos - 16 * i, to_float32_x4(_mm256_loadu_pd(values + end - 4 * i)));
  }
  for (; end > begin; pos -= 4) store(pos - 4, to_float32_bits(values[--end]));
  return start;
}

AVX2 uint8_t* put_residuals(uint8_t* pos, const double* values, int64_t begin, int64_t end) {
  constexpr int64_t kGroupSize = 128;
  while (end - begin >= 4) {
    alignas(32) uint64_t residuals[kGroupSize];
    const int64_t count = std::min(kGroupSize, (end - begin) & ~int64_t{3});
    end -= count;
    __m256i any_bits = _mm256_setzero_si256();
    for (int64_t i = count - 4; i >= 0; i -= 4) {
      const __m256d four = _mm256_loadu_pd(values + end + i);
      const __m256i bits = _mm256_castpd_si256(_mm256_xor_pd(four, _mm256_cvtps_pd(to_float32_x4(four))));
      _mm256_store_si256(reinterpret_cast<__m256i*>(residuals + i), bits);
      any_bits = _mm256_or_si256(any_bits, bits);
    }
    // If any residual is 2^56 or more, the group needs the general varint writer.
    if (!_mm256_testz_si256(any_bits, _mm256_set1_epi64x(int64_t(uint64_t{0xFF} << 56)))) {
      pos = put_varints(pos, reinterpret_cast<const int64_t*>(residuals), 0, count);
      continue;
    }
    for (int64_t i = count; i > 0; i -= 4) {
      __builtin_prefetch(pos - 512, 1);
      for (int lane = 1; lane <= 4; ++lane) pos = put_short_varint(pos, residuals[i - lane]);
    }
  }
  while (end > begin) pos = put_varint_fast(pos, residual(values[--end]));
  return pos;
}

// Reads 64 flags at a time, so it may also read flags before `begin`. Those are masked out.
AVX2 uint8_t* put_positions(uint8_t* pos, const uint8_t* flags, int64_t begin, int64_t end) {
  for (; end > begin && end >= 64; end -= 64) {
    const auto* vectors = reinterpret_cast<const __m256i*>(flags + end - 64);
    const uint32_t low = _mm256_movemask_epi8(_mm256_slli_epi16(_mm256_loadu_si256(vectors), 7));
    const uint32_t high = _mm256_movemask_epi8(_mm256_slli_epi16(_mm256_loadu_si256(vectors + 1), 7));
    for (uint64_t set_bits = (uint64_t{high} << 32 | low) & ~uint64_t{0} << std::max<int64_t>(64 - (end - begin), 0);
         set_bits;) {
      const int64_t leading_zeros = _lzcnt_u64(set_bits);
      pos = put_varint_fast(pos, end - 1 - leading_zeros - begin);
      set_bits = _bzhi_u64(set_bits, 63 - leading_zeros);
    }
  }
  return put_positions_scalar(pos, flags, begin, end);
}

// Returns a bit mask of the terminators in the 64 bytes at `pos`.
AVX2 inline uint64_t find_terminators(const uint8_t* pos) {
  const uint32_t low = _mm256_movemask_epi8(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(pos)));
  const uint32_t high = _mm256_movemask_epi8(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(pos + 32)));
  return ~(uint64_t{high} << 32 | low);
}

// Decodes the varints that end in the 64 bytes at `pos`. None of them may be longer than four bytes. Also reads the
// eight bytes before `pos`.
AVX2 inline uint64_t* get_short_varints(const uint8_t* pos, uint64_t terminators, uint64_t* out) {
  for (int i = 0; i < 8; ++i, pos += 8, terminators >>= 8) {
    const __m256i bytes = _mm256_broadcastsi128_si256(load<__m128i>(pos - 8));
    const __m256i words =
        _mm256_shuffle_epi8(bytes, *reinterpret_cast<const __m256i*>(tables.shuffle[terminators & 255]));
    // If a lane has a terminator in its first three bytes, the bytes up to the last such terminator belong to earlier
    // varints, and must be shifted out. The comparisons count those bytes: each gives -1 for one byte.
    const __m256i earlier_terminators = _mm256_andnot_si256(words, _mm256_set1_epi32(0x808080));
    __m256i earlier_bytes = _mm256_setzero_si256();
    for (const int threshold : {0, 0xFF, 0xFFFF}) {
      earlier_bytes =
          _mm256_sub_epi32(earlier_bytes, _mm256_cmpgt_epi32(earlier_terminators, _mm256_set1_epi32(threshold)));
    }
    const __m256i payloads = _mm256_srlv_epi32(words, _mm256_slli_epi32(earlier_bytes, 3)) & _mm256_set1_epi8(0x7F);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi16(int16_t(0x8001)), payloads);
    const __m256i values = _mm256_madd_epi16(pairs, _mm256_set1_epi32(0x40000001));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_cvtepu32_epi64(_mm256_castsi256_si128(values)));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + 4),
                        _mm256_cvtepu32_epi64(_mm256_extracti128_si256(values, 1)));
    out += _mm_popcnt_u32(terminators & 255);
  }
  return out;
}

AVX2 bool get_varints(const Buffer& bytes, int64_t* ends, size_t count, Buffer& values) {
  struct Chunk {
    uint64_t terminators;    // A bit mask of the terminators in these 64 bytes.
    uint64_t values_before;  // How many values come before this chunk.
  };
  const uint8_t* data = bytes.data();
  const size_t full_chunks = bytes.size() / 64;
  const Buffer scratch((full_chunks + 1) * sizeof(Chunk));
  Chunk* chunks = scratch.as<Chunk>();
  const uint64_t already_decoded = values.count<uint64_t>();
  uint64_t total = 0;
  for (size_t i = 0; i <= full_chunks; ++i) {
    const uint64_t terminators = _bzhi_u64(find_terminators(data + 64 * i), i < full_chunks ? 64 : bytes.size() % 64);
    chunks[i] = {terminators, already_decoded + total};
    total += _mm_popcnt_u64(terminators);
  }
  // A fast path for scalars, which are common. If there are as many varints as Features and no Feature is empty, each
  // Feature has exactly one value.
  uint64_t not_scalars = total + 1 != count || ends[0];
  for (size_t i = not_scalars ? count : 1; i < count; ++i) not_scalars |= ends[i] == ends[i - 1];
  if (!not_scalars) std::iota(ends, ends + count, already_decoded);
  for (size_t i = 0; i < count && not_scalars; ++i) {
    const uint64_t end = ends[i];
    ends[i] = chunks[end / 64].values_before + _mm_popcnt_u64(_bzhi_u64(chunks[end / 64].terminators, end % 64));
  }

  auto* out = reinterpret_cast<uint64_t*>(values.extend(8 * total));
  if (total == bytes.size()) {  // Every varint is a single byte.
    std::copy(data, data + total, out);
    return true;
  }
  const uint8_t* pos = data;
  for (size_t i = 0; i <= full_chunks; ++i) {
    const uint8_t* base = data + 64 * i + 1;
    const uint64_t continuations = ~chunks[i].terminators, continuation_pairs = continuations & continuations << 1;
    // The SIMD path needs a previous chunk to read from, and varints of at most four bytes. The first varint is checked
    // separately, because it may start in an earlier chunk.
    if (i && !(continuation_pairs & continuation_pairs << 2) && base + _tzcnt_u64(~continuations) - pos <= 4) {
      out = get_short_varints(base - 1, ~continuations, out);
      pos = base + 63 - _lzcnt_u64(~continuations);
      continue;
    }
    for (uint64_t terminators = chunks[i].terminators; terminators; terminators = _blsr_u64(terminators)) {
      const uint8_t* next = base + _tzcnt_u64(terminators);
      const size_t size = next - pos;
      if (__builtin_expect(size <= 8, 1)) {
        *out++ = _pext_u64(load<uint64_t>(pos), tables.extract[size]);
      } else if (size <= 10) {
        *out++ = _pext_u64(load<uint64_t>(pos), tables.extract[8]) | get_varint(pos + 8, size - 8) << 56;
      } else {
        return false;
      }
      pos = next;
    }
  }
  return true;
}

}  // namespace

const Kernels* vector_kernels() {
  static const Kernels avx2{put_varints, put_as_float32, put_residuals, put_positions, get_varints};
  // AMD processors before Zen 3 run pdep and pext in microcode, which is slower than the portable code.
  const bool slow_bmi2 = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && !slow_bmi2 ? &avx2 : nullptr;
}

}  // namespace seqrecords
#else
const seqrecords::Kernels* seqrecords::vector_kernels() { return nullptr; }
#endif
