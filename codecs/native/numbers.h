// Decodes the numbers of a stream straight into their final type and place.
#pragma once

#include "streams.h"

namespace seqrecords {

// Moves the integers or doubles in `stream.values`, which are those of the rows from `first_row`, to `stream.decoded`.
// The byte offsets of later Features then start from 0 again.
void decode_numbers(Stream& stream, int64_t first_row);

// Completes a stream after the last call of decode_numbers(): `values` has all numbers, and the Feature ends count
// them.
void finish_numbers(Stream& stream);

}  // namespace seqrecords
