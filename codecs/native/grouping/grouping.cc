#include "grouping.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace seqrecords {
namespace {

using Numbers = std::vector<int32_t>;
constexpr int32_t kNone = -1;

// A set of the numbers below a limit. A bit of one level says whether a word of the level below it has any bit.
class NumberSet {
 public:
  explicit NumberSet(size_t limit) {
    do levels_.emplace_back(limit = limit / 64 + 1);
    while (limit > 1);
  }
  void insert(size_t number) {
    for (auto& words : levels_) {
      words[number / 64] |= uint64_t{1} << number % 64;
      number /= 64;
    }
  }
  void erase(size_t number) {
    for (auto& words : levels_) {
      if (words[number / 64] &= ~(uint64_t{1} << number % 64)) return;
      number /= 64;
    }
  }
  // Returns the smallest member that is at least `number`, or kNone.
  int32_t next(size_t number, size_t level = 0) const {
    if (level == levels_.size()) return kNone;
    const auto& words = levels_[level];
    if (const uint64_t bits = words[number / 64] >> number % 64) return number + __builtin_ctzll(bits);
    const int32_t word = next(number / 64 + 1, level + 1);
    return word == kNone ? kNone : 64 * word + __builtin_ctzll(words[word]);
  }

 private:
  std::vector<std::vector<uint64_t>> levels_;
};

// Returns the rows that have at least `min_length`: the longest first, and equal ones in their order.
Numbers longest_first(const int32_t* lengths, int64_t count, int32_t min_length) {
  Numbers rows;
  int32_t longest = 0;
  for (int32_t row = 0; row < count; ++row) {
    if (lengths[row] >= min_length) rows.push_back(row);
    longest = std::max(longest, lengths[row]);
  }
  Numbers sorted(rows.size());
  for (int shift = 0; shift < 32 && longest >> shift; shift += 8) {  // A radix sort.
    const auto digit = [&](int32_t row) { return (longest - lengths[row]) >> shift & 255; };
    size_t starts[257] = {};
    for (const int32_t row : rows) ++starts[digit(row) + 1];
    std::partial_sum(starts, starts + 257, starts);
    for (const int32_t row : rows) sorted[starts[digit(row)]++] = row;
    rows.swap(sorted);
  }
  return rows;
}

// The rows of a run that are in no pack yet.
class FreeRows {
 public:
  FreeRows(const int32_t* lengths, int64_t count)
      : lengths_(lengths), sorted_(longest_first(lengths, count, 1)), ranks_(count), by_row_(count), by_rank_(count) {
    for (size_t rank = 0; rank < sorted_.size(); ++rank) {
      ranks_[sorted_[rank]] = rank;
      put_back(sorted_[rank]);
    }
  }
  void put_back(int32_t row) {
    by_row_.insert(row);
    by_rank_.insert(ranks_[row]);
  }
  void take(int32_t row) {
    by_row_.erase(row);
    by_rank_.erase(ranks_[row]);
  }
  // These three return kNone if there is no such row.
  int32_t first() const { return by_row_.next(0); }
  int32_t longest() const { return from_rank(0); }
  int32_t longest_up_to(int64_t length) const {
    const auto is_too_long = [&](int32_t row) { return lengths_[row] > length; };
    return from_rank(std::partition_point(sorted_.begin(), sorted_.end(), is_too_long) - sorted_.begin());
  }

 private:
  int32_t from_rank(size_t rank) const {
    const int32_t found = by_rank_.next(rank);
    return found == kNone ? kNone : sorted_[found];
  }

  const int32_t* lengths_;
  Numbers sorted_, ranks_;
  NumberSet by_row_, by_rank_;
};

struct Packing {
  Numbers packs;  // The pack of each row, or kNone.
  int64_t count = 0, elements = 0;
  int64_t emptiest = 0;  // The elements of the pack that has the fewest.
};

Packing pack_one_by_one(const int32_t* lengths, int64_t count, int64_t length) {
  Packing result{Numbers(count, kNone), 0, 0, length};
  FreeRows free_rows(lengths, count);
  for (Numbers members; free_rows.first() != kNone; members.clear(), ++result.count) {
    int64_t room = length;
    const auto add = [&](int32_t row) {
      free_rows.take(row);
      members.push_back(row);
      room -= lengths[row];
    };
    int32_t row;
    add(free_rows.longest());
    // Rows in their stored order have all kinds of lengths, which leaves the exchanges below something to choose from.
    while ((row = free_rows.longest()) != kNone && room >= 2 * int64_t{lengths[row]}) add(free_rows.first());
    while ((row = free_rows.longest_up_to(room)) != kNone) add(row);
    for (int32_t& member : members) {
      if (room && (row = free_rows.longest_up_to(room + lengths[member])) != kNone && lengths[row] > lengths[member]) {
        room -= lengths[row] - lengths[member];
        free_rows.take(row);
        free_rows.put_back(member);
        member = row;
      }
      result.packs[member] = result.count;
    }
    result.elements += length - room;
    result.emptiest = std::min(result.emptiest, length - room);
  }
  return result;
}

Packing pack_first_fit(const int32_t* lengths, int64_t count, int64_t length) {
  Packing result{Numbers(count, kNone), 0, 0, length};
  Numbers rooms;
  for (int32_t row = 0; row < count; ++row) {
    if (lengths[row] <= 0) continue;
    const auto fits = [&](int32_t room) { return room >= lengths[row]; };
    const size_t pack = result.packs[row] = std::find_if(rooms.begin(), rooms.end(), fits) - rooms.begin();
    if (pack == rooms.size()) rooms.push_back(length);
    rooms[pack] -= lengths[row];
    result.elements += lengths[row];
  }
  result.count = rooms.size();
  for (const int32_t room : rooms) result.emptiest = std::min(result.emptiest, length - room);
  return result;
}

Packing pack(const int32_t* lengths, int64_t count, int64_t length) {
  Packing packing = pack_one_by_one(lengths, count, length);
  if ((packing.count - 1) * length < packing.elements) return packing;  // Fewer packs cannot hold the elements.
  Packing first_fit = pack_first_fit(lengths, count, length);
  return first_fit.count < packing.count ? first_fit : packing;
}

// Returns how many rows the first run has. A row counts as at least `min_length`.
int64_t run_rows(const int32_t* lengths, int64_t count, int64_t capacity, int64_t min_length) {
  int64_t room = capacity * std::clamp<int64_t>((1 << 23) / capacity, 64, 256), rows = 0;
  count = std::min<int64_t>(count, 1 << 23);
  while (rows < count && (room -= std::max<int64_t>(lengths[rows], min_length)) >= 0) ++rows;
  return rows;
}

Run write_labels(const Numbers& groups, int64_t count, uint16_t* labels) {
  std::vector<uint16_t> label_of_group(count, kNoGroup);
  uint16_t next_label = 0;
  for (const int32_t group : groups) {
    if (group != kNone && label_of_group[group] == kNoGroup) label_of_group[group] = next_label++;
    *labels++ = group == kNone ? kNoGroup : label_of_group[group];
  }
  return {int64_t(groups.size()), count};
}

}  // namespace

Run group_packs(const int32_t* lengths, int64_t count, int64_t length, uint16_t* labels) {
  int64_t rows = run_rows(lengths, count, length, 1);
  Packing best = pack(lengths, rows, length);
  if (rows < count && best.count && best.emptiest < length) {  // A shorter run may do without the emptiest pack.
    for (int64_t removed = 0; removed < best.emptiest;) removed += std::max(lengths[--rows], 0);
    Packing shorter = pack(lengths, rows, length);
    if (shorter.elements * best.count > best.elements * shorter.count) best = std::move(shorter);
  }
  return write_labels(best.packs, best.count, labels);
}

Run group_batches(const int32_t* lengths, int64_t count, int64_t max_elements, int64_t max_rows, uint16_t* labels) {
  const int64_t rows = run_rows(lengths, count, max_elements, (max_elements + max_rows - 1) / max_rows);
  Numbers batches(rows, kNone);
  int64_t batch_count = 0, free_rows = 0;
  for (const int32_t row : longest_first(lengths, rows, 0)) {
    if (!free_rows) {
      free_rows = lengths[row] ? std::min(max_rows, max_elements / lengths[row]) : max_rows;
      ++batch_count;
    }
    batches[row] = batch_count - 1;
    --free_rows;
  }
  return write_labels(batches, batch_count, labels);
}

void number_segments(const int64_t* segments, const int64_t* packs, int64_t pack_count, int32_t* ids,
                     int32_t* positions) {
  for (int64_t pack = 0; pack < pack_count; ++pack) {
    for (int64_t segment = packs[pack]; segment < packs[pack + 1]; ++segment) {
      const int64_t start = segments[segment], stop = segments[segment + 1];
      std::fill(ids + start, ids + stop, int32_t(segment - packs[pack] + 1));
      std::iota(positions + start, positions + stop, 0);
    }
  }
}

}  // namespace seqrecords
