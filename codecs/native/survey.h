// Collects statistics about the keys of records, from which a spec can be inferred.
#pragma once

#include <map>

#include "streams.h"

namespace seqrecords {

struct Range {
  int64_t min = INT64_MAX, max = -1;

  void add(int64_t value);
};

// The statistics of one key.
struct KeyStats {
  int kinds = 0;      // One bit for each Kind that was seen, including None.
  int64_t rows = 0;   // The rows that have the key. A context Feature without a kind does not count.
  int64_t bytes = 0;  // The approximate size of its map entries, including their keys.
  Range time_steps;   // The number of time steps in a FeatureList.
  Range values;       // The number of values in a Feature that has a kind.
  int64_t last_row = -1;
  // The key's content in `last_row`. If a record repeats a key, protobuf keeps only the last value.
  Bytes last_content{};
};

// The keys of the result are (in_feature_lists, name).
std::map<std::pair<bool, std::string>, KeyStats> survey(const Records& records);

}  // namespace seqrecords
