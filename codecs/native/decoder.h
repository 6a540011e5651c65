// Decodes records into columns.
#pragma once

#include "streams.h"

namespace seqrecords {

// Returns one column for each node of the plan. A Fault from this function has no row number: the caller finds the
// first bad row by decoding smaller ranges of the records.
// With `borrow_strings`, a column of large strings has no `text`. Its `values` are their addresses in the records.
std::vector<Column<Buffer>> decode(const Plan& plan, const KeyTable& table, const Records& records,
                                   bool borrow_strings = false);

}  // namespace seqrecords
