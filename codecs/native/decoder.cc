// Builds lists, nulls and exact values from the streams of the keys, and checks that they are consistent.
#include "decoder.h"

#include <algorithm>
#include <numeric>

#include "decimal.h"

namespace seqrecords {
namespace {

bool same_bytes(const Buffer& a, const Buffer& b) {
  return a.size() == b.size() && !std::memcmp(a.data(), b.data(), a.size());
}

class ColumnBuilder {
 public:
  ColumnBuilder(const Plan& plan, std::vector<Stream> streams, int64_t rows)
      : plan_(plan),
        streams_(std::move(streams)),
        rows_(rows),
        columns_(plan.nodes.size()),
        row_ends_(plan.nodes.size() + 1) {}

  std::vector<Column<Buffer>> run() {
    std::vector<std::vector<Stream*>> lengths(plan_.nodes.size());
    for_each_key(Role::Lengths, [&](const Key& key, Stream& stream) {
      lengths[key.node].resize(plan_.nodes[key.node].lists.size());
      lengths[key.node][key.level] = &stream;
    });
    for_each_key(Role::Values, [&](const Key& key, Stream& stream) { add_leaf(key, stream, lengths[key.node]); });
    for_each_key(Role::Nulls, [&](const Key& key, Stream& stream) { add_nulls(key, stream); });
    for_each_key(Role::Exact, [&](const Key& key, Stream& stream) { add_exact(key, stream); });
    return std::move(columns_);
  }

 private:
  template <class Visit>
  void for_each_key(Role role, Visit visit) {
    for (size_t i = 0; i < streams_.size(); ++i) {
      if (plan_.keys[i].role == role) visit(plan_.keys[i], streams_[i]);
    }
  }

  static void require(bool condition, const Key& key, const char* cause) {
    if (!condition) throw Fault{cause, key.name};
  }

  // Returns the offsets of the rows among the elements of the list node `list`. For -1, each row has one element.
  const int64_t* row_ends_under(int list) {
    Buffer& ends = row_ends_[list + 1];
    if (!ends) {
      ends = Buffer(8 * (rows_ + 1));
      int64_t* out = ends.as<int64_t>();
      if (list < 0) {
        std::iota(out, out + rows_ + 1, int64_t{0});
      } else {
        const int64_t *list_row_ends = row_ends_of(list), *offsets = columns_[list].offsets.as<int64_t>();
        for (int64_t row = 0; row <= rows_; ++row) out[row] = offsets[list_row_ends[row]];
      }
    }
    return ends.as<int64_t>();
  }

  // Returns the offsets of the rows among the entries of `node`.
  const int64_t* row_ends_of(int node) {
    const std::vector<int>& lists = plan_.nodes[node].lists;
    return row_ends_under(lists.empty() ? -1 : lists.back());
  }

  uint8_t* nulls_of(int node) {
    Buffer& nulls = columns_[node].nulls;
    if (!nulls) nulls = Buffer::zeros(row_ends_of(node)[rows_]);
    return nulls.data();
  }

  void set_nulls(int node, const std::vector<int64_t>& positions) {
    for (const int64_t position : positions) nulls_of(node)[position] = 1;
  }

  // Each leaf under a list gives that list's offsets. The first leaf sets them, and the other leaves must match.
  void set_offsets(int list, Buffer& offsets, const Key& key) {
    if (columns_[list].offsets) {
      require(same_bytes(columns_[list].offsets, offsets), key,
              "its lengths differ from those of another field of the same list");
    } else {
      columns_[list].offsets = std::move(offsets);
    }
  }

  void add_leaf(const Key& key, Stream& stream, const std::vector<Stream*>& lengths) {
    const std::vector<int>& lists = plan_.nodes[key.node].lists;
    const size_t depth = lists.size();
    // The depth of the list that one Feature holds. If it equals `depth`, each Feature holds a scalar.
    const size_t feature_depth = key.in_feature_lists ? 1 : 0;
    std::vector<Buffer> offsets(depth);
    for (size_t level = feature_depth + 1; level < depth; ++level) {
      offsets[level] = lengths_to_offsets(key, *lengths[level], level + 1 < depth ? *lengths[level + 1] : stream);
    }
    const std::vector<int64_t>& missing = key.in_feature_lists ? stream.missing_time_steps : stream.missing_rows;
    if (feature_depth == depth) {
      expand_scalars(key, stream, missing);
    } else {
      offsets[feature_depth] =
          std::move((feature_depth + 1 < depth ? *lengths[feature_depth + 1] : stream).feature_ends());
    }
    if (key.in_feature_lists) offsets[0] = std::move(stream.row_ends);
    for (size_t level = 0; level < depth; ++level) set_offsets(lists[level], offsets[level], key);
    set_nulls(feature_depth == depth ? key.node : lists[feature_depth], missing);
    if (key.in_feature_lists) set_nulls(lists[0], stream.missing_rows);

    Column<Buffer>& column = columns_[key.node];
    column.offsets = std::move(stream.text_ends);
    if (key.kind == Kind::Bytes && stream.strings != Stream::kBorrow) {
      column.text = std::move(stream.values);
    } else {
      column.values = std::move(stream.values);
    }
  }

  // Turns the lengths in a #len stream into offsets. In each Feature, the lengths must add up to the number of values
  // in the same Feature of `inner`, the stream of the next deeper level.
  static Buffer lengths_to_offsets(const Key& key, Stream& lengths, Stream& inner) {
    const size_t count = lengths.values.count<int64_t>(), features = inner.feature_ends().count<int64_t>();
    Buffer offsets(8 * (count + 1));
    uint64_t *sums = offsets.as<uint64_t>(), sum = sums[0] = 0, invalid = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t length = lengths.values.as<uint64_t>()[i];
      invalid |= length >> 31;
      sums[i + 1] = sum += length;
    }
    if (key.in_feature_lists && !same_bytes(lengths.row_ends, inner.row_ends)) invalid = 1;
    const uint64_t *ends = lengths.feature_ends().as<uint64_t>(), *expected = inner.feature_ends().as<uint64_t>();
    for (size_t i = 0; i < features && !invalid; ++i) invalid = sums[ends[i]] ^ expected[i];
    require(!invalid, key, "its #len keys do not add up to its values");
    return offsets;
  }

  // Checks that each Feature holds one value, and inserts a zero or an empty string for each missing Feature.
  static void expand_scalars(const Key& key, Stream& stream, const std::vector<int64_t>& missing) {
    const int64_t* ends = stream.feature_ends().as<int64_t>();
    const int64_t count = stream.feature_ends().count<int64_t>() - 1;
    uint64_t size_bits = 0;
    for (int64_t i = 0; i < count; ++i) size_bits |= ends[i + 1] - ends[i];
    if (size_bits > 1 || ends[count] + int64_t(missing.size()) != count) {
      throw mismatch("it holds a list where the spec has one value", key.name);
    }
    if (missing.empty()) return;
    if (stream.kind == Kind::Bytes) {
      Buffer expanded(8 * (count + 1));
      for (int64_t i = 0; i <= count; ++i) expanded.as<int64_t>()[i] = stream.text_ends.as<int64_t>()[ends[i]];
      stream.text_ends = std::move(expanded);
      if (stream.strings == Stream::kBorrow) stream.values = expand_numbers<uint64_t>(stream.values, ends, count);
    } else {
      const int width = stream.width();
      const auto expand = width == 1   ? expand_numbers<uint8_t>
                          : width == 2 ? expand_numbers<uint16_t>
                          : width == 4 ? expand_numbers<uint32_t>
                                       : expand_numbers<uint64_t>;
      stream.values = expand(stream.values, ends, count);
    }
  }

  template <class T>
  static Buffer expand_numbers(const Buffer& values, const int64_t* ends, int64_t count) {
    Buffer expanded(sizeof(T) * count);
    for (int64_t i = 0; i < count; ++i) expanded.as<T>()[i] = ends[i + 1] > ends[i] ? values.as<T>()[ends[i]] : 0;
    return expanded;
  }

  void add_nulls(const Key& key, Stream& stream) {
    if (!stream.values.size()) return;
    uint8_t* nulls = nulls_of(key.node);
    const int64_t *entries = row_ends_of(key.node), *ends = stream.row_ends.as<int64_t>();
    const int64_t* offsets =
        plan_.nodes[key.node].type == Type::List ? columns_[key.node].offsets.as<int64_t>() : nullptr;
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t i = ends[row]; i < ends[row + 1]; ++i) {
        const uint64_t position = stream.values.as<uint64_t>()[i];
        require(position < uint64_t(entries[row + 1] - entries[row]), key, "it names a position that is not there");
        const int64_t entry = entries[row] + position;
        require(!offsets || offsets[entry] == offsets[entry + 1], key, "it calls a list null that has elements");
        nulls[entry] = 1;
      }
    }
  }

  // Restores exact values from what is left in an #exact stream. A row without that key keeps its float32 values.
  void add_exact(const Key& key, Stream& stream) {
    if (key.kind == Kind::Int && !stream.values.size()) return;
    Column<Buffer>& column = columns_[key.node];
    const int64_t *entries = row_ends_of(key.node), *ends = stream.row_ends.as<int64_t>();
    if (key.kind == Kind::Bytes) column.offsets = Buffer::zeros(8 * (entries[rows_] + 1));
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t count = ends[row + 1] - ends[row], first = entries[row], entry_count = entries[row + 1] - first;
      require(!count || count == entry_count, key, "it does not have one value for each entry");
      if (key.kind == Kind::Int) {
        uint64_t* __restrict bits = column.values.as<uint64_t>() + first;
        const uint64_t* __restrict residuals = stream.values.as<uint64_t>() + ends[row];
        for (int64_t i = 0; i < count; ++i) bits[i] ^= residuals[i];
        continue;
      }
      const int64_t* text = stream.text_ends.as<int64_t>() + ends[row];
      for (int64_t i = 0; i < entry_count; ++i) column.offsets.as<int64_t>()[first + i + 1] = text[count ? i + 1 : 0];
      for (int64_t i = 0; i < count; ++i) {
        const std::string_view digits(stream.values.as<char>() + text[i], text[i + 1] - text[i]);
        require(nearest_double(digits, column.values.as<double>()[first + i]), key,
                "it holds text that is not a number");
      }
    }
    if (key.kind == Kind::Bytes) column.text = std::move(stream.values);
  }

  const Plan& plan_;
  std::vector<Stream> streams_;
  const int64_t rows_;
  std::vector<Column<Buffer>> columns_;
  std::vector<Buffer> row_ends_;  // The cached results of row_ends_under(), at index list + 1.
};

}  // namespace

std::vector<Column<Buffer>> decode(const Plan& plan, const KeyTable& table, const Records& records,
                                   bool borrow_strings) {
  return ColumnBuilder(plan, read_streams(plan, table, records, borrow_strings), records.count).run();
}

}  // namespace seqrecords
