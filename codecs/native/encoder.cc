// Writes each record backwards, from its last byte to its first. A field's content is then written before its length,
// so no separate pass has to compute sizes.
#include "encoder.h"

#include <algorithm>
#include <cfenv>

#include "framing.h"
#include "kernels.h"
#include "preamble.h"

namespace seqrecords {
namespace {

enum class ValueSource { Ints, Int32s, Floats, Doubles, Residuals, Strings, Nulls };

// Everything that is needed to write one key.
struct KeyOutput {
  const Key* key;
  ValueSource source;
  const void* values;
  const int64_t* offsets = nullptr;                // For strings: their offsets into `values`.
  const uint8_t* absent = nullptr;                 // A flag for each row that omits the key.
  int outermost = -1;                              // The outermost list node above the values, or -1 if there is none.
  int innermost = -1;                              // The innermost one, or -1.
  std::vector<const int64_t*> inner_offsets = {};  // The offsets of each list below the outermost one.
  Buffer key_field = {};                           // 16 bytes of padding, then the encoded key field of the map entry.
  Preamble preamble = {};
  int64_t width = 0;       // The bytes per value, or 0 for strings.
  int64_t exact_mask = 0;  // All bits are set for an #exact key, and none for other keys.
};

struct Span {
  int64_t begin, end;
};

// A scope guard that sets the default floating-point environment. TensorFlow changes how its threads round, and the
// records must not depend on the calling thread.
struct DefaultRounding {
  DefaultRounding() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&saved); }
  std::fenv_t saved;
};

void require(bool valid) {
  if (!valid) throw Fault{"the array's buffers do not match its length and offsets"};
}

// Checks that the offsets are not negative and never decrease. Returns the last offset.
int64_t check_offsets(const View& offsets, int64_t entries) {
  require(offsets.width == 8 && offsets.size == entries + 1);
  const int64_t* pos = offsets.as<int64_t>();
  int64_t sign_bits = pos[0];
  for (int64_t i = 0; i < entries; ++i) sign_bits |= pos[i + 1] | int64_t(uint64_t(pos[i + 1]) - pos[i]);
  require(sign_bits >= 0);
  return pos[entries];
}

// Checks every buffer once, so that the write loops need no checks. Returns the number of entries of each node.
std::vector<int64_t> validate(const Plan& plan, const std::vector<Column<View>>& columns, int64_t rows) {
  require(columns.size() == plan.nodes.size() && rows >= 0);
  std::vector<int64_t> entries(columns.size()), elements(columns.size());
  for (size_t i = 0; i < columns.size(); ++i) {
    const auto& [type, lists] = plan.nodes[i];
    const auto& [values, offsets, text, nulls] = columns[i];
    const int64_t count = entries[i] = lists.empty() ? rows : elements[lists.back()];
    require(!nulls.data || (nulls.size == count && nulls.width == 1));
    if (type == Type::List) elements[i] = check_offsets(offsets, count);
    if (type == Type::Bytes || type == Type::Decimal) require(check_offsets(offsets, count) <= text.size * text.width);
    if (type != Type::List && type != Type::Struct && type != Type::Bytes) {
      const bool may_be_narrow = type == Type::Float || type == Type::Int;
      require(values.size == count && (values.width == 8 || (values.width == 4 && may_be_narrow)));
    }
  }
  return entries;
}

// Writes the tag and the length of a field whose content is [pos, end). Like every put function, it writes before `pos`
// and returns the new start.
inline uint8_t* put_header(uint8_t* pos, const uint8_t* end, uint8_t tag) {
  const uint64_t size = end - pos;
  if (__builtin_expect(size >> 14, 0)) {
    pos = put_varint(pos, size);
  } else {
    const bool two_bytes = size > 127;
    store<uint16_t>(pos - 2, two_bytes ? (size >> 7 << 8) | (size & 127) | 128 : size << 8);
    pos -= 1 + two_bytes;
  }
  *--pos = tag;
  return pos;
}

// Copies `size` bytes so that they end at `pos`. If `can_read_before`, a short string is copied as one 16-byte move,
// which also reads the 16 - size bytes before `from`.
inline uint8_t* put_bytes(uint8_t* pos, const uint8_t* from, size_t size, bool can_read_before) {
  if (size <= 16 && can_read_before) {
    std::memcpy(pos - 16, from + size - 16, 16);
  } else if (size) {
    std::memcpy(pos - size, from, size);
  }
  return pos - size;
}

class Writer {
 public:
  Writer(const Plan& plan, const std::vector<Column<View>>& columns, int64_t rows)
      : plan_(plan), columns_(columns), rows_(rows), spans_(plan.nodes.size() + 1) {
    const std::vector<int64_t> entries = validate(plan, columns, rows);
    for (size_t i = 0; i < plan.nodes.size(); ++i) {
      const auto& [type, lists] = plan.nodes[i];
      if (type == Type::List) lists_.push_back({int(i), lists.empty() ? -1 : lists.back(), offsets_of(i)});
    }
    for (auto key = plan.keys.rbegin(); key != plan.keys.rend(); ++key) {
      if (key->role != Role::Nulls || columns[key->node].nulls.data) add_key(*key, entries);
    }
  }

  Encoded write() {
    Encoded out{Buffer(max_bytes_ + rows_ * 32 + kPadding), Buffer(8 * (rows_ + 1)), Buffer(4 * rows_)};
    int64_t* offsets = out.offsets.as<int64_t>();
    uint8_t* pos = out.bytes.data() + out.bytes.size();
    offsets[rows_] = out.bytes.size();
    for (int64_t row = rows_ - 1; row >= 0; --row) {
      span(-1) = {row, row + 1};
      for (const List& list : lists_) {
        const Span parent = span(list.parent);
        __builtin_prefetch(list.offsets + parent.begin - 64);
        span(list.node) = {list.offsets[parent.begin], list.offsets[parent.end]};
      }
      uint8_t* const end = pos -= kFooterBytes;
      if (!plan_.example) pos = put_feature_lists(pos, row);
      pos = put_context(pos, row, out.exact_bytes);
      if (end - pos > kMaxRecordBytes) {
        throw Fault{
            "its record would take " + std::to_string(end - pos) + " bytes, and protobuf's limit is 2 GB", {}, row};
      }
      write_header_and_footer(pos, end - pos);
      out.checksums.as<uint32_t>()[row] = load<uint32_t>(end);
      pos -= kHeaderBytes;
      offsets[row] = pos - out.bytes.data();
    }
    return out;
  }

 private:
  struct List {
    int node, parent;
    const int64_t* offsets;
  };

  Span& span(int list) { return spans_[list + 1]; }
  const int64_t* offsets_of(int node) const { return columns_[node].offsets.as<int64_t>(); }

  void add_key(const Key& key, const std::vector<int64_t>& entries) {
    // A #len key is written like an integer leaf that replaces the list node whose lengths it holds.
    const int node = key.role == Role::Lengths ? plan_.nodes[key.node].lists[key.level] : key.node;
    const auto& [type, lists] = plan_.nodes[node];
    const Column<View>& column = columns_[node];
    const int64_t count = entries[node];
    KeyOutput output{&key, ValueSource::Ints, column.values.data};
    if (key.role == Role::Nulls) {
      output.source = ValueSource::Nulls;
      output.values = column.nulls.data;
    } else if (key.role == Role::Lengths) {
      const int64_t* offsets = offsets_of(node);
      int64_t* lengths = lengths_.emplace_back(8 * count).as<int64_t>();
      for (int64_t i = 0; i < count; ++i) lengths[i] = offsets[i + 1] - offsets[i];
      output.values = lengths;
    } else if (key.kind == Kind::Bytes) {
      output.source = ValueSource::Strings;
      output.values = column.text.data;
      output.offsets = offsets_of(node);
      max_bytes_ += output.offsets[count] - output.offsets[0];
    } else if (key.role == Role::Exact) {
      output.source = ValueSource::Residuals;
    } else if (key.kind == Kind::Float) {
      output.source = column.values.width == 8 ? ValueSource::Doubles : ValueSource::Floats;
    } else if (column.values.width == 4) {
      output.source = ValueSource::Int32s;
    }
    if (key.role != Role::Nulls) output.absent = columns_[lists.empty() ? node : lists[0]].nulls.as<uint8_t>();
    if (!lists.empty()) output.outermost = lists.front(), output.innermost = lists.back();
    for (size_t i = 1; i < lists.size(); ++i) output.inner_offsets.push_back(offsets_of(lists[i]));

    output.preamble = Preamble(key, true);
    output.width = key.role == Role::Lengths ? 8
                   : key.role == Role::Nulls ? 1
                   : key.kind == Kind::Bytes ? 0
                                             : column.values.width;
    output.exact_mask = -int64_t{key.role == Role::Exact};
    output.key_field = Buffer::zeros(16 + 11 + key.name.size());
    uint8_t* const end = output.key_field.data() + output.key_field.size();
    const uint8_t* start = put_header(
        put_bytes(end, reinterpret_cast<const uint8_t*>(key.name.data()), key.name.size(), false), end, 0x0A);
    std::memmove(output.key_field.data() + 16, start, end - start);
    output.key_field.resize(16 + (end - start));

    // A varint takes up to 10 bytes. The other constants leave room for headers.
    max_bytes_ += count * (key.kind == Kind::Float ? 4 : 10) + rows_ * (output.key_field.size() + 16);
    if (key.in_feature_lists) max_bytes_ += 24 * offsets_of(output.outermost)[rows_];
    (key.in_feature_lists ? feature_lists_ : context_).push_back(std::move(output));
  }

  // Writes the values [begin, end) as the content of a Feature's list: packed numbers, or one field for each string.
  __attribute__((always_inline)) uint8_t* put_values(uint8_t* pos, const KeyOutput& output, int64_t begin,
                                                     int64_t end) const {
    const auto* bytes = static_cast<const uint8_t*>(output.values);
    const auto* doubles = static_cast<const double*>(output.values);
    if (output.source == ValueSource::Ints) {
      return kernels_.put_varints(pos, static_cast<const int64_t*>(output.values), begin, end);
    }
    if (output.source == ValueSource::Floats) return put_bytes(pos, bytes + 4 * begin, 4 * (end - begin), end >= 4);
    if (output.source == ValueSource::Doubles) return kernels_.put_as_float32(pos, doubles, begin, end);
    if (output.source == ValueSource::Residuals) return kernels_.put_residuals(pos, doubles, begin, end);
    if (output.source == ValueSource::Nulls) return kernels_.put_positions(pos, bytes, begin, end);
    if (output.source == ValueSource::Int32s) {
      return kernels_.put_int32s(pos, static_cast<const int32_t*>(output.values), begin, end);
    }
    for (; end > begin; --end) {
      const int64_t from = output.offsets[end - 1], to = output.offsets[end];
      pos = put_header(put_bytes(pos, bytes + from, to - from, to >= 16), pos, 0x0A);
    }
    return pos;
  }

  // Writes the headers that turn the values in [pos, end) into the content of a Feature.
  static uint8_t* put_feature_headers(uint8_t* pos, const uint8_t* end, Kind kind) {
    if (kind != Kind::Bytes && pos != end) pos = put_header(pos, end, 0x0A);
    return put_header(pos, end, uint8_t(kind) << 3 | 2);
  }

  // Writes the content of a FeatureList: one Feature for each time step of the current row.
  uint8_t* put_time_steps(uint8_t* pos, const KeyOutput& output) {
    const Span time_steps = span(output.outermost);
    const TimeStepHeaders& headers = time_step_headers(output.key->kind);
    const size_t table_size = output.key->kind == Kind::Bytes ? 0 : TimeStepHeaders::kTableSize;
    int64_t end = span(output.innermost).end;
    for (int64_t i = time_steps.end - 1; i >= time_steps.begin; --i) {
      int64_t begin = i;
      for (const int64_t* offsets : output.inner_offsets) begin = offsets[begin];
      uint8_t* const feature_end = pos;
      __builtin_prefetch(pos - 512, 1);
      __builtin_prefetch(pos - 576, 1);
      pos = put_values(pos, output, begin, end);
      end = begin;
      if (size_t(feature_end - pos) < table_size) {
        const TimeStepHeaders::Header header = headers.by_packed_size[feature_end - pos];
        store(pos - 8, header.word);
        *(pos -= 9 - header.unused_bits / 8) = 0x0A;
      } else {
        pos = put_header(put_feature_headers(pos, feature_end, output.key->kind), feature_end, 0x0A);
      }
    }
    return pos;
  }

  // Writes the key and the headers that turn the Feature or FeatureList in [pos, end) into a map entry.
  static uint8_t* put_entry_headers(uint8_t* pos, const uint8_t* end, const KeyOutput& output) {
    pos = put_header(pos, end, 0x12);
    return put_header(put_bytes(pos, output.key_field.data() + 16, output.key_field.size() - 16, true), end, 0x0A);
  }

  uint8_t* put_feature_lists(uint8_t* pos, int64_t row) {
    uint8_t* const map_end = pos;
    for (const KeyOutput& output : feature_lists_) {
      if (!output.absent || !output.absent[row]) pos = put_entry_headers(put_time_steps(pos, output), pos, output);
    }
    return put_header(pos, map_end, 0x12);
  }

  uint8_t* put_context(uint8_t* pos, int64_t row, int64_t& exact_bytes) {
    uint8_t* const map_end = pos;
    const Span* const spans = &span(0);
    for (const KeyOutput& output : context_) {
      if (output.absent && output.absent[row]) continue;
      uint8_t* const end = pos;
      const Span values = spans[output.innermost];
      // The hardware prefetcher cannot track this many columns at the same time.
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(output.values) + values.begin * output.width - 192));
      pos = put_values(pos, output, values.begin, values.end);
      if (size_t(end - pos - 1) < output.preamble.max_packed_size) {
        pos = output.preamble.put(pos, end - pos);
      } else if (pos != end || output.source != ValueSource::Nulls) {
        pos = put_entry_headers(put_feature_headers(pos, end, output.key->kind), end, output);
      }
      exact_bytes += (end - pos) & output.exact_mask;
    }
    return put_header(pos, map_end, 0x0A);
  }

  const Plan& plan_;
  const std::vector<Column<View>>& columns_;
  const int64_t rows_;
  const Kernels kernels_ = kernels();
  std::vector<Span> spans_;  // For each list node, the range of its elements in the current row.
  std::vector<List> lists_;
  std::vector<KeyOutput> context_, feature_lists_;  // In reverse order, because writing goes backwards.
  std::vector<Buffer> lengths_;
  // An upper bound on the bytes of all keys. It can be generous, because untouched pages use no memory.
  size_t max_bytes_ = 0;
};

}  // namespace

Encoded encode(const Plan& plan, const std::vector<Column<View>>& columns, int64_t rows) {
  const DefaultRounding rounding;
  Encoded out = Writer(plan, columns, rows).write();
  out.overflowed = std::fetestexcept(FE_OVERFLOW);
  return out;
}

}  // namespace seqrecords
