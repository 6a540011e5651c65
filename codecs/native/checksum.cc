// Computes CRC-32C with the processor's CRC instruction, or with lookup tables if there is no such instruction.
#include "checksum.h"

#include <array>

#include "buffer.h"
#include "cpu.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#define CRC_TARGET
#if defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#endif

namespace seqrecords {
namespace {

using Table = std::array<uint32_t, 256>;

uint32_t crc_after_zeros(uint32_t crc, size_t bytes) {
  for (size_t bit = 0; bit < 8 * bytes; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
  return crc;
}

// Advances a CRC over a fixed number of zero bytes. This operation is linear, so it takes only four table lookups, one
// for each byte of the CRC.
class CrcAdvancer {
 public:
  explicit CrcAdvancer(size_t bytes) {
    for (int bit = 0; bit < 32; ++bit) {
      Table& table = tables_[bit / 8];
      const uint32_t bit_crc = crc_after_zeros(1u << bit, bytes), bit_value = 1u << bit % 8;
      for (uint32_t low = 0; low < bit_value; ++low) table[bit_value + low] = table[low] ^ bit_crc;
    }
  }
  uint32_t operator()(uint32_t crc) const {
    return tables_[0][crc & 255] ^ tables_[1][crc >> 8 & 255] ^ tables_[2][crc >> 16 & 255] ^ tables_[3][crc >> 24];
  }

 private:
  std::array<Table, 4> tables_{};
};

const CrcAdvancer advance1(1), advance4(4), advance8(8);

uint32_t update_with_tables(uint32_t crc, const uint8_t* pos, size_t size) {
  for (; size >= 8; pos += 8, size -= 8) crc = advance8(crc ^ load<uint32_t>(pos)) ^ advance4(load<uint32_t>(pos + 4));
  for (; size; --size) crc = advance1(crc ^ *pos++);
  return crc;
}

#ifdef CRC_TARGET
#if defined(__x86_64__)
CRC_TARGET inline uint64_t add_word(uint64_t crc, const uint8_t* pos) {
  return _mm_crc32_u64(crc, load<uint64_t>(pos));
}
CRC_TARGET inline uint32_t add_byte(uint32_t crc, uint8_t byte) { return _mm_crc32_u8(crc, byte); }
const bool has_crc_instruction = (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"));
#else
// These use assembly because compilers differ in how they enable the CRC intrinsics for a single function.
inline uint64_t add_word(uint64_t crc, const uint8_t* pos) {
  asm(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(load<uint64_t>(pos)));
  return crc;
}
inline uint32_t add_byte(uint32_t crc, uint8_t byte) {
  asm(".arch_extension crc\ncrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"(uint32_t{byte}));
  return crc;
}
#if defined(__linux__)
const bool has_crc_instruction = getauxval(AT_HWCAP) & HWCAP_CRC32;
#elif defined(__ARM_FEATURE_CRC32)
const bool has_crc_instruction = true;
#else
const bool has_crc_instruction = false;
#endif
#endif

constexpr size_t kLongLaneBytes = 512, kShortLaneBytes = 64;
const CrcAdvancer advance_long(kLongLaneBytes), advance_short(kShortLaneBytes);

// Computes the CRCs of three adjacent ranges (lanes) at the same time, and then combines them. The CRC instruction
// takes three cycles, but a new one can start every cycle, so three lanes are as fast as one.
template <size_t kLaneBytes>
CRC_TARGET inline uint32_t update_in_three_lanes(uint32_t crc, const uint8_t*& pos, size_t& size,
                                                 const CrcAdvancer& advance) {
  for (; size >= 3 * kLaneBytes; pos += 3 * kLaneBytes, size -= 3 * kLaneBytes) {
    uint64_t first = crc, second = 0, third = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < kLaneBytes; i += 8) {
      // The hardware prefetcher does not work well on lanes this short.
      if (i % 16 == 0) __builtin_prefetch(pos + 3 * (kLongLaneBytes + i));
      first = add_word(first, pos + i);
      second = add_word(second, pos + kLaneBytes + i);
      third = add_word(third, pos + 2 * kLaneBytes + i);
    }
    crc = advance(advance(first) ^ second) ^ third;
  }
  return crc;
}

CRC_TARGET uint32_t update_with_instruction(uint32_t crc, const uint8_t* pos, size_t size) {
  crc = update_in_three_lanes<kLongLaneBytes>(crc, pos, size, advance_long);
  crc = update_in_three_lanes<kShortLaneBytes>(crc, pos, size, advance_short);
  for (; size >= 8; pos += 8, size -= 8) crc = add_word(crc, pos);
  for (; size; --size) crc = add_byte(crc, *pos++);
  return crc;
}
#endif

uint32_t update(uint32_t crc, const uint8_t* data, size_t size) {
#ifdef CRC_TARGET
  if (has_crc_instruction && !portable_only.load(std::memory_order_relaxed)) {
    return update_with_instruction(crc, data, size);
  }
#endif
  return update_with_tables(crc, data, size);
}

}  // namespace

uint32_t masked_crc(const uint8_t* data, size_t size) {
  const uint32_t crc = ~update(~0u, data, size);
  return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

}  // namespace seqrecords
