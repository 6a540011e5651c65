// Finds which strings an array of objects needs, so that equal strings can share one object.
#pragma once

#include <string_view>
#include <vector>

#include "../encoder.h"

namespace seqrecords {

struct StringCells {
  // The strings are at the `addresses` or, without those, in `text`. Without `positions`, there is one cell for each
  // string. Otherwise there is one for each position, which is either that of a string or, for padding, beyond them.
  StringCells(View offsets, View text, View addresses, View positions);

  std::vector<std::string_view> distinct;
  std::vector<int64_t> uses;  // How many cells have each of `distinct`, and then how many are padding.
  Buffer indices;             // uint64. For each cell, its index in `uses`.
};

}  // namespace seqrecords
