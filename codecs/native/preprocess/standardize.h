// Standardizes numbers.
#pragma once

#include "../encoder.h"

namespace seqrecords {

// Writes (value - mean) / deviation for each float or double of `values`, computed in doubles and rounded by
// to_float32_bits. `means` and `deviations` are doubles, and repeat until the values end. The result is 0 where the
// flag in `nulls` is set. `nulls` may be empty, and `out` may be the memory of the floats.
void standardize(View values, View nulls, View means, View deviations, View out);

}  // namespace seqrecords
