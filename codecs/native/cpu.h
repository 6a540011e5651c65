// A switch that turns off processor-specific instructions, so that tests can run the portable code too.
#pragma once

#include <atomic>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "seqrecords needs a little-endian machine");

namespace seqrecords {

inline std::atomic<bool> portable_only{false};

}  // namespace seqrecords
