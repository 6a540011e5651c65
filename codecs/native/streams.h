// Collects the contents of many records into one stream of values for each key.
#pragma once

#include "preamble.h"
#include "wire.h"

namespace seqrecords {

// Records that may be anywhere in memory. Each must be followed by kPadding readable bytes.
struct Records {
  const uint64_t* addresses;
  const int64_t* lengths;
  int64_t count;

  Bytes operator[](int64_t row) const {
    const auto* pos = reinterpret_cast<const uint8_t*>(addresses[row]);
    return {pos, pos + lengths[row]};
  }
};

// The values of one key in all records. The `_ends` buffers hold int64 offsets, and start with a 0.
struct Stream {
  const Preamble* preamble = nullptr;
  // The stream of the key that last followed this key. It predicts the next key of a record.
  Stream* next = nullptr;
  Kind kind = Kind::None;  // None if the key is ignored.
  bool in_feature_lists = false;
  // Whether the fast path has seen more than 16 bytes of values in one Feature. The processor can predict a branch on
  // this flag, but not a branch on each size.
  bool has_long_values = false;
  bool sparse = false;    // Many rows may omit the key, and they are not listed in `missing_rows`.
  int64_t rows = 0;       // How many rows have been read.
  Buffer row_ends;        // Where each row ends: among the time steps for a FeatureList, otherwise among the values.
  Buffer time_step_ends;  // Where each time step ends among the values.
  // The bytes of strings, or numbers. While records are read, the numbers are as the records have them, and the Feature
  // ends of those numbers count bytes. In the end they have the type of their leaf, or int64 for a key with a #.
  Buffer values;
  Buffer decoded;               // The numbers that were already decoded and removed from `values`.
  size_t decoded_features = 0;  // How many Features have their values in `decoded`.
  Buffer text_ends;             // Where each string ends, if they are put one after the other.
  // With kBorrow, strings stay in the records, and `values` has their addresses. kMayBorrow turns into kBorrow if the
  // first string is large, and otherwise into kCopy.
  enum { kCopy, kMayBorrow, kBorrow } strings = kCopy;
  // The rows without the key, and the rows or time steps whose Feature has no kind.
  std::vector<int64_t> missing_rows, missing_time_steps;
  const Key* key = nullptr;
  bool is_double = false;  // The floats become doubles.
  // The #exact stream of doubles. Where it has a residual for each value, they are applied at once. It then has no
  // values for those rows.
  Stream* residuals = nullptr;

  int width() const { return kind == Kind::Int ? key->int_type.width : is_double ? 8 : 4; }  // Of a number.
  // Where each Feature ends among the values.
  Buffer& feature_ends() { return in_feature_lists ? time_step_ends : row_ends; }
};

// A hash table that finds the keys of a plan by name.
class KeyTable {
 public:
  explicit KeyTable(const Plan& plan);
  int find(bool in_feature_lists, Bytes name) const;  // Returns the index of the key, or -1.

  std::vector<Preamble> preambles;  // One for each key of the plan.

 private:
  struct Slot {
    uint64_t prefix = 0;          // The first eight bytes of the name.
    uint32_t length_and_map = 0;  // 2 * the length of the name + in_feature_lists.
    int key = -1;
  };
  std::vector<Buffer> names_;
  std::vector<Slot> slots_;
  int shift_;
};

// Returns one stream for each key of the plan.
std::vector<Stream> read_streams(const Plan& plan, const KeyTable& table, const Records& records, bool borrow_strings);

}  // namespace seqrecords
