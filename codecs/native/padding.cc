// Padding has two stages. `Layout` finds where each list goes, once for all arrays of a group. `write` then moves
// bytes.
#include "padding.h"

#include <algorithm>
#include <new>

namespace seqrecords {
namespace {

// The `count` consecutive entries from `source` go to the consecutive cells from `target`. A cell is a place in the
// output, which holds either an entry or padding.
struct Run {
  int64_t source, count, target;
};

struct Runs {
  const Run *first, *last;
  const Run* begin() const { return first; }
  const Run* end() const { return last; }
};

Runs runs_in(const Buffer& buffer) { return {buffer.as<Run>(), buffer.as<Run>() + buffer.count<Run>()}; }

// Multiplies sizes. The limit is more than any machine has, and is low enough that sums of sizes cannot overflow.
int64_t multiply(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product >> 46) throw std::bad_alloc();
  return product;
}

int64_t round_up(int64_t size, int64_t multiple) { return multiply(size / multiple + (size % multiple > 0), multiple); }

// Checks the offsets of the lists in `runs`, and returns the length of the longest list.
int64_t longest_list(Runs runs, View offset_view) {
  const int64_t* const offsets = offset_view.as<int64_t>();
  int64_t longest = 0, sign_bits = 0;
  for (const Run& run : runs) {
    if (run.source + run.count >= offset_view.size) throw Fault{"a list lies outside its offsets"};
    for (int64_t list = run.source; list < run.source + run.count; ++list) {
      const int64_t length = uint64_t(offsets[list + 1]) - uint64_t(offsets[list]);
      longest = std::max(longest, length);
      sign_bits |= length | offsets[list] | offsets[list + 1];
    }
  }
  if (sign_bits < 0) throw Fault{"the offsets must rise from 0"};
  return longest;
}

// Where the lists of one level of one batch go.
struct Level {
  const int64_t* offsets;
  int64_t size;           // The number of cells that each list gets.
  int64_t first_cell;     // The first cell of the first list.
  int64_t first_row;      // The first row of the batch.
  int64_t lists_per_row;  // How many lists a padded row has at this level.
};

// Appends one run to `out` for the elements of each list in `runs`.
// This is the only code that chooses which elements of a list are kept, and where among its cells they go.
void place_elements(Runs runs, const Level level, const PadOptions options, Buffer& out) {
  int64_t lists = 0;
  for (const Run& run : runs) lists += run.count;
  Run* next = reinterpret_cast<Run*>(out.extend(lists * sizeof(Run)));
  for (const Run run : runs) {
    for (int64_t i = 0; i < run.count; ++i) {
      const int64_t start = level.offsets[run.source + i], length = level.offsets[run.source + i + 1] - start;
      const int64_t kept = std::min(length, level.size);
      int64_t skipped = options.truncate == Truncate::KeepLast ? length - kept : 0;
      if (options.truncate == Truncate::Random && length > kept) {
        const int64_t row = level.first_row + (run.target + i) / level.lists_per_row;
        skipped = options.draws.as<uint64_t>()[row] % uint64_t(length - kept + 1);
      }
      const int64_t cells_in_front = options.pad_in_front ? level.size - kept : 0;
      *next = {start + skipped, kept, level.first_cell + (run.target + i) * level.size + cells_in_front};
      next += kept > 0;  // An empty list needs no run. A branch here would often be mispredicted.
    }
  }
  out.resize(reinterpret_cast<uint8_t*>(next) - out.data());
}

// The places of a group's items in consecutive batches.
class Layout {
 public:
  explicit Layout(const Group& group) : group_(group) {}

  // Adds the batch of the rows [start, stop), and returns how many bytes it takes in all arrays of the group.
  int64_t add_batch(int64_t start, int64_t stop, const PadOptions& options) {
    previous_ = {cells_, runs_.size(), shapes_.size()};
    int64_t cells = std::max(stop - start, options.rows);
    shapes_.push(cells);
    const Run rows{start, stop - start, 0};
    if (group_.dimensions.empty() && rows.count) {
      runs_.push(Run{start, rows.count, cells_});
      longest_run_ = std::max(longest_run_, rows.count);
    }
    Runs lists{&rows, &rows + 1};
    int64_t lists_per_row = 1;
    for (size_t level = 0; level < group_.dimensions.size(); ++level) {
      const Dimension& dimension = group_.dimensions[level];
      const int64_t longest = longest_list(lists, dimension.offsets);
      const int64_t size = dimension.size ? dimension.size : round_up(longest, dimension.multiple);
      if (longest > size && options.truncate == Truncate::Never) throw mismatch("a list is too long", "");
      shapes_.push(size);
      cells = multiply(cells, size);
      const int64_t* const offsets = dimension.offsets.as<int64_t>();
      if (level + 1 == group_.dimensions.size()) {
        place_elements(lists, {offsets, size, cells_, start, lists_per_row}, options, runs_);
        longest_run_ = std::max(longest_run_, std::min(longest, size));
      } else {
        Buffer& inner_lists = scratch_[level % 2];
        inner_lists.resize(0);
        place_elements(lists, {offsets, size, 0, start, lists_per_row}, options, inner_lists);
        lists = runs_in(inner_lists);
        lists_per_row = multiply(lists_per_row, size);
      }
    }
    cells_ += cells;
    int64_t cell_bytes = 0;
    for (const Items& items : group_.arrays) cell_bytes += items.item_bytes;
    return multiply(cells, cell_bytes);
  }

  void remove_last_batch() {
    cells_ = previous_.cells;
    runs_.resize(previous_.run_bytes);
    shapes_.resize(previous_.shape_bytes);
  }

  int64_t cells() const { return cells_; }
  int64_t longest_run() const { return longest_run_; }
  Runs runs() const { return runs_in(runs_); }  // Their sources rise, and so do their targets.
  Buffer take_shapes() { return std::move(shapes_); }

 private:
  const Group& group_;
  int64_t cells_ = 0, longest_run_ = 0;
  Buffer runs_, shapes_, scratch_[2];
  struct {
    int64_t cells;
    size_t run_bytes, shape_bytes;
  } previous_ = {};
};

using Vector = uint64_t __attribute__((vector_size(16)));

// The output is filled this far ahead of the items, which then overwrite the fill while it is still in the CPU cache.
constexpr int64_t kFillBytes = 16 << 10;

template <int64_t kBytes>
void store_repeated(uint8_t* out, Vector vector) {
  for (int64_t i = 0; i < kBytes; i += sizeof vector) store(out + i, vector);
}

void fill_bytes(uint8_t* out, int64_t size, uint64_t fill) {
  if (!fill) {
    std::memset(out, 0, size);
    return;
  }
  for (int64_t i = 0; i < size; i += kPadding) store_repeated<kPadding>(out + i, Vector{fill, fill});
}

// Lists are mostly short, and a memcpy of varying size mispredicts its branches. So bytes move in whole chunks.
template <bool kIsMask, int64_t kChunkBytes>
Buffer write_in_chunks(const Layout& layout, const Items items) {
  static_assert(kChunkBytes <= kPadding);
  const int64_t total = multiply(layout.cells(), items.item_bytes);
  const uint8_t* const values = items.values.as<uint8_t>();
  const int64_t value_bytes = items.values.size * items.values.width, item_count = value_bytes / items.item_bytes;
  const Vector fill{items.fill, items.fill}, ones{0x0101010101010101, 0x0101010101010101};
  Buffer buffer(total);
  uint8_t* const out = buffer.data();
  int64_t filled = 0;
  for (const Run run : layout.runs()) {
    if (!kIsMask && run.source + run.count > item_count) throw Fault{"a list lies outside its values"};
    const int64_t target = run.target * items.item_bytes, size = run.count * items.item_bytes;
    if (target + size > filled) {
      const int64_t stop = std::min(total, target + size + kFillBytes);
      fill_bytes(out + filled, stop - filled, items.fill);
      filled = stop;
    }
    if (kIsMask) {
      for (int64_t i = 0; i < size; i += kChunkBytes) store_repeated<kChunkBytes>(out + target + i, ones);
    } else if (const int64_t source = run.source * items.item_bytes; source + size + kChunkBytes <= value_bytes) {
      for (int64_t i = 0; i < size; i += kChunkBytes) std::memcpy(out + target + i, values + source + i, kChunkBytes);
    } else {  // The values may be in Arrow's memory, which has no extra room at its end.
      std::memcpy(out + target, values + source, size);
    }
    store_repeated<kChunkBytes>(out + target + size, fill);  // Repairs what the last chunk wrote after the run.
  }
  fill_bytes(out + filled, total - filled, items.fill);
  return buffer;
}

template <bool kIsMask>
Buffer write(const Layout& layout, const Items& items) {
  const bool is_narrow = multiply(layout.longest_run(), items.item_bytes) <= 16;
  return is_narrow ? write_in_chunks<kIsMask, 16>(layout, items) : write_in_chunks<kIsMask, 64>(layout, items);
}

void check_arguments(const std::vector<Group>& groups, View edge_view, const PadOptions& options) {
  const int64_t* const edges = edge_view.as<int64_t>();
  if (edge_view.width != 8 || edge_view.size < 2 || edges[0] < 0 || !std::is_sorted(edges, edges + edge_view.size)) {
    throw Fault{"there must be two or more rising edges"};
  }
  if (options.truncate == Truncate::Random &&
      (options.draws.width != 8 || options.draws.size < edges[edge_view.size - 1])) {
    throw Fault{"each row needs a draw"};
  }
  for (const Group& group : groups) {
    for (const Dimension& dimension : group.dimensions) {
      if (dimension.offsets.width != 8 || dimension.size < 0) throw Fault{"each dimension needs offsets and a size"};
      if (dimension.multiple < 1) throw Fault{"each dimension needs a multiple"};
    }
    for (const Items& items : group.arrays) {
      if (items.item_bytes < 1) throw Fault{"each item needs a size"};
    }
  }
}

}  // namespace

std::vector<PaddedGroup> pad(const std::vector<Group>& groups, View edge_view, const PadOptions& options) {
  check_arguments(groups, edge_view, options);
  const int64_t* const edges = edge_view.as<int64_t>();
  std::vector<Layout> layouts(groups.begin(), groups.end());
  int64_t bytes = 0;
  for (int64_t batch = 0; batch + 1 < edge_view.size; ++batch) {
    // The next batch is likely to be as large as the earlier ones. If so, its layout would be made for nothing.
    if (batch && bytes + bytes / batch > options.max_bytes) break;
    for (Layout& layout : layouts) bytes += layout.add_batch(edges[batch], edges[batch + 1], options);
    if (batch && bytes > options.max_bytes) {
      for (Layout& layout : layouts) layout.remove_last_batch();
      break;
    }
  }
  std::vector<PaddedGroup> padded(groups.size());
  for (size_t i = 0; i < groups.size(); ++i) {
    padded[i].shapes = layouts[i].take_shapes();
    for (const Items& items : groups[i].arrays) {
      padded[i].arrays.push_back(items.is_mask ? write<true>(layouts[i], items) : write<false>(layouts[i], items));
    }
  }
  return padded;
}

}  // namespace seqrecords
