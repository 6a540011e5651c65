// Reads many ranges of a local file in one call, so that Python's lock is released once and not for each range.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace seqrecords {

struct FileRange {
  int64_t start;
  size_t size;
};

// Appends the bytes of each range at `out + filled`, as far as the file has them. Returns 0, or the errno of a failed
// read. `ranges` and `filled` are updated as bytes arrive, so a second call continues after an interrupted read.
int read_ranges(int descriptor, std::vector<FileRange>& ranges, uint8_t* out, size_t& filled);

}  // namespace seqrecords
