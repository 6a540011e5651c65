// Converts Arrow's decimals to and from the text that records store, such as -12.30.
#pragma once

#include <string_view>

#include "plan.h"

namespace seqrecords {

// Sets `value` to the double nearest to `digits`. Returns false if `digits` is not a plain number such as -12.30.
bool nearest_double(std::string_view digits, double& value);

// Converts `count` unscaled integers of `width` bytes to text and to their nearest doubles. Null entries become zero.
Column<Buffer> format_decimals(const uint8_t* unscaled, int64_t count, int width, int scale, const uint8_t* nulls);

// The inverse of format_decimals. For an entry without text, it uses the entry's double, rounded to `scale`.
Buffer parse_decimals(const Column<const void*>& column, int64_t count, int width, int precision, int scale);

}  // namespace seqrecords
