// Counts the kinds and the lengths of the Features of each key.
#include "survey.h"

#include <algorithm>

namespace seqrecords {
namespace {

// Adds a Feature to the statistics. Returns false if the Feature has no kind.
bool add_feature(KeyStats& stats, Bytes feature) {
  const Kind kind = unwrap_feature(feature);
  stats.kinds |= 1 << int(kind);
  if (kind == Kind::None) return false;
  int64_t count = 0;
  while (!feature.empty()) {
    const Bytes payload = take_values(feature, kind);
    if (kind == Kind::Int) {
      count += std::count_if(payload.begin, payload.end, [](uint8_t byte) { return byte < 0x80; });
    } else {
      count += kind == Kind::Float ? payload.size() / 4 : 1;
    }
  }
  stats.values.add(count);
  return true;
}

void add_time_steps(KeyStats& stats, Bytes content) {
  int64_t time_steps = 0;
  for (; !content.empty(); ++time_steps) add_feature(stats, take_field(content, 0x0A));
  stats.time_steps.add(time_steps);
}

}  // namespace

void Range::add(int64_t value) {
  min = std::min(min, value);
  max = std::max(max, value);
}

std::map<std::pair<bool, std::string>, KeyStats> survey(const Records& records) {
  std::map<std::pair<bool, std::string>, KeyStats> stats_by_key;
  std::vector<std::pair<bool, KeyStats*>> keys_in_row;
  for (int64_t row = 0; row < records.count; ++row) {
    try {
      keys_in_row.clear();
      const auto visit = [&](bool in_feature_lists, Bytes name, Bytes content) {
        KeyStats& stats = stats_by_key[{in_feature_lists, std::string(name.text())}];
        stats.bytes += name.size() + content.size() + 6;
        stats.last_content = content;
        if (std::exchange(stats.last_row, row) != row) keys_in_row.emplace_back(in_feature_lists, &stats);
      };
      for_each_map_entry(records[row], [](Bytes&) {}, visit);
      for (const auto& [in_feature_lists, stats] : keys_in_row) {
        if (in_feature_lists) add_time_steps(*stats, stats->last_content);
        stats->rows += in_feature_lists || add_feature(*stats, stats->last_content);
      }
    } catch (Fault& fault) {
      fault.row = row;
      throw;
    }
  }
  return stats_by_key;
}

}  // namespace seqrecords
