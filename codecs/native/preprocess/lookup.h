// Finds the ids of values in a vocabulary.
#pragma once

#include "../encoder.h"

namespace seqrecords {

// These must have the same numbers as in figures.py.
constexpr uint32_t kUnknownId = 1, kFirstId = 2;

// Integers or strings. Integers have 8 bytes each in `numbers`. Strings have `offsets` into `text` instead.
struct Values {
  View numbers, offsets, text;

  bool are_strings() const { return offsets.data != nullptr; }
  int64_t count() const { return are_strings() ? offsets.size - 1 : numbers.size; }
};

// The table does not change after it is built, so any number of threads may use it.
class LookupTable {
 public:
  // The value at index i gets the id kFirstId + i. The table copies what it needs.
  explicit LookupTable(const Values& vocabulary);

  // Writes an int64 for each value: its id, kUnknownId, or 0 if its flag in `nulls` is set. `nulls` may be empty, and
  // `out` may be the memory of the numbers.
  void find(const Values& values, View nulls, View out) const;

 private:
  // A slot of the hash table. Most values are compared with `word` and `size` alone, which saves a cache miss.
  struct Slot {
    uint64_t word;  // An integer, the bytes of a string that has at most 8, or the hash of a longer string.
    uint32_t size;  // The size of a string.
    uint32_t id;    // 0 in an empty slot.
  };

  bool try_direct_table(const Values& vocabulary);
  template <bool kStrings, class Visit>
  void for_each_slot(const Values& values, Visit visit) const;

  const bool has_strings_;
  // Integers that are close together need no hashing. `direct_ids_` has an id for each number of their range, and
  // then one for all other numbers.
  Buffer direct_ids_;
  bool has_short_ids_ = false;  // The ids there are uint16 instead of uint32, so that more fit in the CPU cache.
  uint64_t lowest_ = 0;
  Buffer slots_;           // Open addressing with linear probing.
  Buffer offsets_, text_;  // The strings of the vocabulary.
};

// Returns an int64 for each string: the position of an earlier string that is equal, or else its own position. It finds
// only short strings, and only as many different ones as a small table holds.
Buffer find_repeats(const Values& strings);

}  // namespace seqrecords
