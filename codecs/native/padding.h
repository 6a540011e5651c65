// Pads, truncates and masks nested lists, for many batches in one call.
#pragma once

#include <vector>

#include "encoder.h"

namespace seqrecords {

// These must have the same numbers as in dense.py.
enum class Truncate { Never, KeepFirst, KeepLast, Random };

// One level of lists.
struct Dimension {
  View offsets;      // int64
  int64_t size;      // The padded size, or 0 for the longest list in each batch.
  int64_t multiple;  // Without a size, the length of the longest list is rounded up to a multiple of this.
};

// The items that the innermost lists contain. An item is a number, or a dense array of numbers.
struct Items {
  bool is_mask;  // Then there are no values, and each item is one byte that is 1.
  View values;
  int64_t item_bytes;
  uint64_t fill;  // The padding value, repeated to make 8 bytes.
};

// Arrays that are inside the same lists, and so are padded in the same way.
struct Group {
  std::vector<Dimension> dimensions;  // Outermost first. Without dimensions, only rows are added.
  std::vector<Items> arrays;
};

struct PadOptions {
  int64_t rows;  // If this is not 0, empty rows are added to a batch that has fewer rows.
  Truncate truncate;
  View draws;         // uint64. For Truncate::Random: a random number for each row.
  bool pad_in_front;  // Whether the padding of a list comes before its elements.
  int64_t max_bytes;  // Padding stops before the batch that would make the output larger, unless that is the first.
};

struct PaddedGroup {
  Buffer shapes;               // int64. For each batch: its rows, and then the size of each dimension.
  std::vector<Buffer> arrays;  // Each has the dense arrays of all batches, one after another.
};

// Pads the batches that lie between consecutive `edges`, which count rows. Throws a Fault with `mismatch` if a list is
// too long and must not be truncated.
std::vector<PaddedGroup> pad(const std::vector<Group>& groups, View edges, const PadOptions& options);

}  // namespace seqrecords
