// Precomputed protobuf headers for short lists of numbers, so that they can be written or matched in one operation.
#pragma once

#include "plan.h"

namespace seqrecords {

// The bytes of a context map entry that come before its packed numbers:
//
//   0x0A entry_length*  0x0A key_length key  0x12 feature_length*  kind_tag list_length*  0x0A packed_length*
//
// If every length fits in one byte, these bytes are the same in every record, except the four lengths marked *. Each of
// those is a constant plus the size of the packed numbers.
class Preamble {
 public:
  Preamble() = default;
  // With `for_writing`, the bytes are aligned to the end of the vectors, because the encoder writes backwards.
  Preamble(const Key& key, bool for_writing) {
    const size_t name_size = key.name.size();
    if (key.in_feature_lists || key.kind == Kind::Bytes || name_size + 10 > kMaxBytes) return;
    size = name_size + 10;
    max_packed_size = 127 - (name_size + 8);
    const std::string bytes = std::string{0x0A, char(name_size + 8), 0x0A, char(name_size)} + key.name +
                              std::string{0x12, 4, char(int(key.kind) << 3 | 2), 2, 0x0A, 0};
    for (size_t i = 0, pos = for_writing ? kMaxBytes - size : 0; i < size; ++i, ++pos) {
      template_[pos / 16][pos % 16] = bytes[i];
      used_mask_[pos / 16][pos % 16] = 0xFF;
      length_mask_[pos / 16][pos % 16] = i == 1 || (i > name_size + 4 && (i - name_size) % 2) ? 0xFF : 0;
    }
  }

  // Writes the preamble before `pos`, for numbers that take `packed_size` bytes. Requires `for_writing`.
  uint8_t* put(uint8_t* pos, uint8_t packed_size) const {
    store(pos - 32, template_[0] + (length_mask_[0] & packed_size));
    store(pos - 16, template_[1] + (length_mask_[1] & packed_size));
    return pos - size;
  }

  // Returns whether the bytes at `pos` are this preamble, for numbers that take `packed_size` bytes. Requires that
  // `for_writing` was false.
  bool matches(const uint8_t* pos, uint8_t packed_size) const {
    const auto difference =
        WordVector(((load<ByteVector>(pos) ^ (template_[0] + (length_mask_[0] & packed_size))) & used_mask_[0]) |
                   ((load<ByteVector>(pos + 16) ^ (template_[1] + (length_mask_[1] & packed_size))) & used_mask_[1]));
    return !(difference[0] | difference[1]);
  }

  size_t size = 0;
  // The preamble can be used for 1 to this many bytes of numbers. It is 0 if the key cannot have a preamble.
  size_t max_packed_size = 0;

 private:
  typedef uint8_t ByteVector __attribute__((vector_size(16)));
  typedef uint64_t WordVector __attribute__((vector_size(16)));
  static constexpr size_t kMaxBytes = 32;
  ByteVector template_[2] = {};     // The preamble for a packed size of 0.
  ByteVector length_mask_[2] = {};  // 0xFF at the four lengths that depend on the packed size.
  ByteVector used_mask_[2] = {};    // 0xFF at every byte of the preamble.
};

// Lookup tables for the headers of a time step with packed numbers. A time step starts with the tag 0x0A. Up to eight
// header bytes follow, which depend only on the kind and on the size of the numbers.
struct TimeStepHeaders {
  static constexpr size_t kTableSize = 1024;

  struct Header {
    // The header bytes after the tag, in the high bytes of the word. The default value matches no input.
    uint64_t word = 1;
    uint32_t unused_bits = 8;  // How many low bits of `word` are not part of the header.
    uint32_t packed_size = 0;
  };
  Header by_packed_size[kTableSize], by_feature_size[kTableSize];

  explicit TimeStepHeaders(Kind kind) {
    const auto varint = [](size_t n) {
      return n < 128 ? std::string{char(n)} : std::string{char(n | 128), char(n >> 7)};
    };
    for (uint32_t packed_size = 0; packed_size < kTableSize; ++packed_size) {
      const std::string list = packed_size ? '\x0A' + varint(packed_size) : "";
      const std::string feature = char(int(kind) << 3 | 2) + varint(list.size() + packed_size) + list;
      const std::string bytes = std::string(8, 0) + varint(feature.size() + packed_size) + feature;
      by_packed_size[packed_size] = {load<uint64_t>(bytes.data() + bytes.size() - 8), uint32_t(8 * (16 - bytes.size())),
                                     packed_size};
      if (feature.size() + packed_size < kTableSize) {
        by_feature_size[feature.size() + packed_size] = by_packed_size[packed_size];
      }
    }
  }
};

inline const TimeStepHeaders kIntHeaders(Kind::Int), kFloatHeaders(Kind::Float);

inline const TimeStepHeaders& time_step_headers(Kind kind) { return kind == Kind::Int ? kIntHeaders : kFloatHeaders; }

}  // namespace seqrecords
