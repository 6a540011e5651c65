// Divides rows into packs, or into batches that fit a budget. The rules are in docs/orders.md, and are fixed for good.
#pragma once

#include <cstdint>

namespace seqrecords {

constexpr uint16_t kNoGroup = 0xFFFF;

// Consecutive rows that are divided into groups among themselves.
struct Run {
  int64_t rows, groups;
};

// Both functions divide the first run of `count` rows. `labels` gets the group of each of its rows, or kNoGroup. The
// groups are numbered in the order of their first rows. No row may be too long for a group of its own.

// A row without elements is left out.
Run group_packs(const int32_t* lengths, int64_t count, int64_t length, uint16_t* labels);

// A row with a negative length is left out.
Run group_batches(const int32_t* lengths, int64_t count, int64_t max_elements, int64_t max_rows, uint16_t* labels);

// Writes the segment id and the position of each element of some packs. `segments` has the first element of each
// segment, and `packs` the first segment of each pack. Both also have the end of the last one.
void number_segments(const int64_t* segments, const int64_t* packs, int64_t pack_count, int32_t* ids,
                     int32_t* positions);

}  // namespace seqrecords
