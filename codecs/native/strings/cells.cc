// Finds which strings an array of objects needs.
#include "cells.h"

#include <algorithm>
#include <numeric>

#include "../preprocess/lookup.h"

namespace seqrecords {

StringCells::StringCells(View offset_view, View text, View addresses, View position_view) {
  const bool is_padded = position_view.width, are_borrowed = addresses.width;
  if (offset_view.width != 8 || offset_view.size < 1 || (is_padded && position_view.width != 8) ||
      (are_borrowed && (addresses.width != 8 || addresses.size != offset_view.size - 1))) {
    throw Fault{"each string needs an offset, and a text or an address"};
  }
  // Only the strings from `low` up to `high` are used. Their positions rise.
  uint64_t low = 0, high = offset_view.size - 1;
  const uint64_t *positions = position_view.as<uint64_t>(), *const end = positions + position_view.size;
  if (is_padded) {
    const auto is_string = [&](uint64_t position) { return position < high; };
    const auto first = std::find_if(positions, end, is_string);
    const auto last = std::find_if(std::reverse_iterator(end), std::reverse_iterator(first), is_string);
    low = first == end ? high : *first;
    if (first != end) high = std::max(low, *last) + 1;
  }
  const uint64_t count = high - low;
  const int64_t* const offsets = offset_view.as<int64_t>() + low;

  // For each string, `index_of` first has the position of the first equal string, and in the end its index in
  // `distinct`. Borrowed strings are not compared.
  Buffer table = are_borrowed ? Buffer(8 * count) : find_repeats({{}, {offsets, int64_t(count + 1), 8}, text});
  uint64_t* const index_of = table.as<uint64_t>();
  if (are_borrowed) std::iota(index_of, index_of + count, 0);
  for (uint64_t i = 0; i < count; ++i) {
    if (index_of[i] < i) {
      index_of[i] = index_of[index_of[i]];
      continue;
    }
    index_of[i] = distinct.size();
    const char* start = are_borrowed ? addresses.as<const char*>()[low + i] : text.as<char>() + offsets[i];
    distinct.emplace_back(start, offsets[i + 1] - offsets[i]);
  }

  uses.resize(distinct.size() + 1);
  if (!is_padded) {
    for (uint64_t i = 0; i < count; ++i) ++uses[index_of[i]];
    indices = std::move(table);
    return;
  }
  indices = Buffer(8 * position_view.size);
  uint64_t *cell = indices.as<uint64_t>(), padding = 0;
  for (const uint64_t padding_index = distinct.size(); positions < end; ++positions) {
    if (*positions - low < count) {
      ++uses[*cell++ = index_of[*positions - low]];
    } else {
      *cell++ = padding_index;
      ++padding;
    }
  }
  uses.back() = padding;
}

}  // namespace seqrecords
