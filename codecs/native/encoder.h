// Encodes columns as records in TFRecord frames.
#pragma once

#include "plan.h"

namespace seqrecords {

// Borrowed memory: `size` items of `width` bytes.
struct View {
  const void* data = nullptr;
  int64_t size = 0;
  int width = 0;

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
};

struct Encoded {
  Buffer bytes;
  Buffer offsets;           // int64: where in `bytes` each row's frame starts, and where the last one ends.
  Buffer checksums;         // uint32: the masked CRC of each record.
  int64_t exact_bytes = 0;  // How many of the bytes belong to #exact keys.
  bool overflowed = false;  // Some finite double became an infinite float.
};

// A null entry of a leaf must hold zero or an empty string. The values of a Float leaf may be doubles, and those of an
// Int leaf may be int32.
Encoded encode(const Plan& plan, const std::vector<Column<View>>& columns, int64_t rows);

}  // namespace seqrecords
