// Concatenates the payloads of each key, so that varints are decoded in one long loop instead of many short ones.
#include "streams.h"

#include <algorithm>

#include "numbers.h"

namespace seqrecords {
namespace {

// Loads up to eight bytes. If `remaining` is less than eight, the other bytes of the result are zero.
inline uint64_t load_prefix(const uint8_t* pos, size_t remaining) {
  const uint64_t word = load<uint64_t>(pos);
  return remaining >= 8 ? word : word & ((uint64_t{1} << 8 * remaining) - 1);
}

inline uint64_t hash(Bytes name, uint64_t prefix) {
  constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
  uint64_t mixed = prefix * kMultiplier;
  for (size_t i = 8; i < name.size(); i += 8) {
    mixed = (mixed ^ mixed >> 32 ^ load_prefix(name.begin + i, name.size() - i)) * kMultiplier;
  }
  return mixed;
}

// Copies in 64-byte chunks, so it may read and write past the end. An exact copy would branch on the size, and the
// processor often mispredicts that branch.
inline void copy_padded(uint8_t* to, const uint8_t* from, size_t size) {
  std::memcpy(to, from, 64);
  if (size > 1024) {
    std::memcpy(to, from, size);
  } else {
    for (size_t i = 64; i < size; i += 64) std::memcpy(to + i, from + i, 64);
  }
}

inline void append(Buffer& to, Bytes payload) {
  const size_t size = payload.size();
  uint8_t* pos = to.extend(size);
  copy_padded(pos, payload.begin, size);
}

// Returns whether the `size` bytes of packed numbers before `end` finish with a complete number.
inline bool ends_with_complete_number(Kind kind, const uint8_t* end, size_t size) {
  return !((kind == Kind::Int ? end[-1] >> 7 : size) & 3);
}

// Returns the current end of the stream: a count of strings, or for numbers a count of bytes, which finish() converts.
inline int64_t current_end(const Stream& stream) {
  return stream.kind == Kind::Bytes ? stream.text_ends.count<int64_t>() - 1 : stream.values.size();
}

[[noreturn]] __attribute__((noinline, cold)) void throw_wrong_kind(Kind found, Kind expected, Bytes name) {
  throw mismatch(std::string("it holds ") + kind_name(found) + " where the spec has " + kind_name(expected),
                 name.text());
}

// Fast path: consumes strings from the start of a BytesList while they are short.
inline void read_strings_fast(Stream& stream, Bytes& list) {
  constexpr size_t kMaxPerCall = 256, kMaxStringBytes = 32;
  stream.values.reserve(stream.values.size() + std::min(list.size(), kMaxPerCall * kMaxStringBytes));
  stream.text_ends.reserve(stream.text_ends.size() + 8 * std::min(list.size(), kMaxPerCall));
  uint8_t* const text = stream.values.data();
  int64_t* const ends = stream.text_ends.as<int64_t>();
  size_t used_bytes = stream.values.size(), count = stream.text_ends.count<int64_t>();
  const uint8_t *pos = list.begin, *const end = list.end;
  for (const size_t max_count = count + kMaxPerCall; pos != end && count < max_count;) {
    const size_t size = pos[1];
    if (*pos != 0x0A || size > kMaxStringBytes || size + 2 > size_t(end - pos)) break;
    std::memcpy(text + used_bytes, pos + 2, kMaxStringBytes);
    ends[count++] = used_bytes += size;
    pos += size + 2;
  }
  stream.values.resize(used_bytes);
  stream.text_ends.resize(8 * count);
  list.begin = pos;
}

// Adds the addresses of a BytesList's strings. If the stream's first string is small, it adds nothing and returns
// false, and all strings of the stream must be copied.
__attribute__((noinline)) bool add_borrowed_strings(Stream& stream, Bytes list) {
  constexpr size_t kMinBorrowedBytes = 2048;
  while (!list.empty()) {
    const Bytes string = take_values(list, Kind::Bytes);
    if (stream.strings == Stream::kMayBorrow) {
      stream.strings = string.size() < kMinBorrowedBytes ? Stream::kCopy : Stream::kBorrow;
      if (stream.strings == Stream::kCopy) return false;
    }
    stream.values.push(string.begin);
    stream.text_ends.push<int64_t>(stream.text_ends.as<int64_t>()[current_end(stream)] + string.size());
  }
  return true;
}

// Appends the values of a Feature to the stream. Returns false if the Feature has no kind.
__attribute__((always_inline)) inline bool add_feature(Stream& stream, Bytes feature, Bytes name) {
  const Kind expected = stream.kind, kind = unwrap_feature(feature);
  if (kind == Kind::None) return false;
  if (kind != expected) throw_wrong_kind(kind, expected, name);
  if (kind == Kind::Bytes) {
    if (__builtin_expect(stream.strings != Stream::kCopy, 0) && add_borrowed_strings(stream, feature)) return true;
    read_strings_fast(stream, feature);
  }
  while (!feature.empty()) {
    append(stream.values, take_values(feature, kind));
    if (kind == Kind::Bytes) stream.text_ends.push<int64_t>(stream.values.size());
  }
  return true;
}

// Fast path: consumes time steps from the start of a FeatureList while their headers are exactly as seqrecords writes
// them.
void read_time_steps_fast(Stream& stream, Bytes& time_steps) {
  constexpr size_t kMaxPerCall = 256;
  const Kind kind = stream.kind;
  const TimeStepHeaders& headers = time_step_headers(kind);
  stream.values.reserve(stream.values.size() + std::min(time_steps.size(), kMaxPerCall * TimeStepHeaders::kTableSize));
  stream.time_step_ends.reserve(stream.time_step_ends.size() + 8 * kMaxPerCall);
  uint8_t* const values = stream.values.data();
  int64_t* const ends = stream.time_step_ends.as<int64_t>();
  size_t used_bytes = stream.values.size(), count = stream.time_step_ends.count<int64_t>();
  const uint8_t *pos = time_steps.begin, *const end = time_steps.end;
  for (const size_t max_count = count + kMaxPerCall; pos != end && count < max_count;) {
    // The size of the Feature is a varint of one or two bytes, which is decoded without a branch.
    const uint64_t word = load<uint64_t>(pos + 1), two_bytes = word >> 7 & 1;
    const size_t size = (word & 127) | (word >> 1 & 0x7F80 & -two_bytes);
    if (*pos != 0x0A || size >= TimeStepHeaders::kTableSize || size + two_bytes + 2 > size_t(end - pos)) break;
    const uint8_t* const next = pos + 2 + two_bytes + size;
    const TimeStepHeaders::Header header = headers.by_feature_size[size];
    if ((word << header.unused_bits) != header.word || !ends_with_complete_number(kind, next, header.packed_size)) {
      break;
    }
    copy_padded(values + used_bytes, next - header.packed_size, header.packed_size);
    ends[count++] = used_bytes += header.packed_size;
    pos = next;
  }
  stream.values.resize(used_bytes);
  stream.time_step_ends.resize(8 * count);
  time_steps.begin = pos;
}

// Marks the key as missing in all rows from `stream.rows` up to, but not including, `row`.
inline void skip_missing_rows(Stream& stream, int64_t row) {
  int64_t* const ends = stream.row_ends.as<int64_t>();
  const int64_t first = stream.rows, end = ends[first];
  if (stream.sparse && row - first <= 8) {
    std::fill_n(ends + first + 1, 8, end);  // A fixed count is faster, and the padding has room for it.
  } else {
    std::fill(ends + first + 1, ends + row + 1, end);
    for (int64_t missing = first; missing < row && !stream.sparse; ++missing) stream.missing_rows.push_back(missing);
  }
  stream.rows = row;
}

// Returns whether the map entry at `pos` starts with the preamble of the stream's key.
__attribute__((always_inline)) inline bool matches_preamble(const Stream& stream, const uint8_t* pos) {
  const size_t packed_size = pos[1] + 2 - stream.preamble->size;
  return packed_size - 1 < stream.preamble->max_packed_size && stream.preamble->matches(pos, packed_size);
}

// Fast path: consumes map entries from the start of the context while their keys can be predicted. It first tries the
// key that followed `previous` last time, and then the next keys of the plan, up to the first one that is not sparse.
// Returns the stream of the last key that it consumed.
__attribute__((always_inline)) inline Stream* read_context_fast(Stream* previous, int64_t row, Bytes& map) {
  const uint8_t* pos = map.begin;
  for (Stream* stream; pos != map.end && (stream = previous->next); previous = stream) {
    if (__builtin_expect(!matches_preamble(*stream, pos), 0)) {
      for (stream = previous + 1; stream->sparse && !matches_preamble(*stream, pos);) ++stream;
      if (!matches_preamble(*stream, pos)) break;
    }
    const size_t size = pos[1] + 2, header_size = stream->preamble->size, packed_size = size - header_size;
    if (size > size_t(map.end - pos)) break;
    if (stream->kind != Kind::None) {
      if (stream->rows > row || !ends_with_complete_number(stream->kind, pos + size, packed_size)) break;
      if (stream->sparse || stream->rows < row) skip_missing_rows(*stream, row);
      stream->row_ends.as<int64_t>()[stream->rows = row + 1] = stream->values.size() + packed_size;
      uint8_t* to = stream->values.extend(packed_size);
      std::memcpy(to, pos + header_size, 16);
      if ((stream->has_long_values |= packed_size > 16)) {
        std::memcpy(to + 16, pos + header_size + 16, 48);
        if (packed_size > 64) std::memcpy(to + 64, pos + header_size + 64, 64);
      }
    }
    pos += size;
  }
  map.begin = pos;
  return previous;
}

void drop_from(std::vector<int64_t>& positions, int64_t first) {
  while (!positions.empty() && positions.back() >= first) positions.pop_back();
}

// Removes the values that `row` has already added. If a record repeats a key, protobuf keeps only the last value.
void discard_row(Stream& stream, int64_t row) {
  const int64_t* ends = stream.row_ends.as<int64_t>();
  int64_t end = ends[row];
  drop_from(stream.missing_rows, row);
  if (stream.in_feature_lists) {
    drop_from(stream.missing_time_steps, end);
    stream.time_step_ends.resize(8 * (end + 1));
    end = stream.time_step_ends.as<int64_t>()[end];
  }
  if (stream.kind == Kind::Bytes) {
    stream.text_ends.resize(8 * (end + 1));
    end = stream.strings == Stream::kBorrow ? 8 * end : stream.text_ends.as<int64_t>()[end];
  }
  stream.values.resize(end);
}

__attribute__((always_inline)) inline void add_map_entry(Stream& stream, int64_t row, Bytes name, Bytes content) {
  if (stream.rows < row) skip_missing_rows(stream, row);
  if (stream.rows > row) discard_row(stream, row);
  int64_t end;
  if (stream.in_feature_lists) {
    while (!content.empty()) {
      if (stream.kind != Kind::Bytes) read_time_steps_fast(stream, content);
      if (content.empty()) break;
      if (!add_feature(stream, take_field(content, 0x0A), name)) {
        stream.missing_time_steps.push_back(stream.time_step_ends.count<int64_t>() - 1);
      }
      stream.time_step_ends.push(current_end(stream));
    }
    end = stream.time_step_ends.count<int64_t>() - 1;
  } else {
    if (!add_feature(stream, content, name)) stream.missing_rows.push_back(row);
    end = current_end(stream);
  }
  stream.row_ends.as<int64_t>()[stream.rows = row + 1] = end;
}

Stream make_stream(const Plan& plan, const Key& key, int64_t rows, bool borrow_strings) {
  Stream stream;
  if (key.role == Role::Ignored) return stream;
  stream.key = &key;
  stream.kind = key.kind;
  stream.in_feature_lists = key.in_feature_lists;
  stream.sparse = key.role == Role::Nulls;
  stream.is_double = key.kind == Kind::Float && plan.nodes[key.node].type != Type::Float;
  stream.row_ends = Buffer(8 * (rows + 1));
  stream.row_ends.as<int64_t>()[0] = 0;
  stream.values = Buffer(0);
  if (key.in_feature_lists) stream.time_step_ends = Buffer::zeros(8);
  if (key.kind == Kind::Bytes) stream.text_ends = Buffer::zeros(8);
  if (borrow_strings && plan.nodes[key.node].type == Type::Bytes) stream.strings = Stream::kMayBorrow;
  return stream;
}

// Returns the streams whose numbers must be decoded, except the residuals, which it links to their doubles.
std::vector<Stream*> link_encoded_streams(const Plan& plan, Stream* streams) {
  std::vector<Stream*> encoded, residuals(plan.nodes.size());
  for (Stream* stream = streams; stream < streams + plan.keys.size(); ++stream) {
    if (stream->kind == Kind::Int && stream->key->role == Role::Exact) {
      residuals[stream->key->node] = stream;
    } else if (stream->kind == Kind::Int || stream->is_double) {
      encoded.push_back(stream);
    }
  }
  for (Stream* stream : encoded) {
    if (stream->is_double) stream->residuals = residuals[stream->key->node];
  }
  return encoded;
}

// Decodes the numbers of the rows `first_row` up to `row`, which have just been read and are still in the CPU cache.
void decode_rows(const std::vector<Stream*>& encoded, int64_t first_row, int64_t row) {
  for (Stream* stream : encoded) {
    skip_missing_rows(*stream, row);
    if (stream->residuals) skip_missing_rows(*stream->residuals, row);
    decode_numbers(*stream, first_row);
  }
}

// Estimates the final size of each stream from the rows read so far, and reserves it. This avoids copying the streams
// as they grow.
void reserve_streams(std::vector<Stream>& streams, const Records& records, int64_t rows_read) {
  double bytes_read = 1, total_bytes = 1;
  for (int64_t row = 0; row < records.count; ++row) {
    total_bytes += records.lengths[row];
    if (row < rows_read) bytes_read = total_bytes;
  }
  for (Stream& stream : streams) {
    for (Buffer* buffer : {&stream.values, &stream.decoded, &stream.time_step_ends, &stream.text_ends}) {
      if (buffer->size() > 8) buffer->reserve(buffer->size() * (1.1 * total_bytes / bytes_read));
    }
  }
}

}  // namespace

KeyTable::KeyTable(const Plan& plan) : shift_(__builtin_clzll(8 * plan.keys.size() + 1)) {
  slots_.resize(size_t{1} << (64 - shift_));
  for (const Key& key : plan.keys) {
    preambles.emplace_back(key, false);
    const Buffer& copy = names_.emplace_back(key.name.size());
    const Bytes name{copy.data(), std::copy(key.name.begin(), key.name.end(), copy.data())};
    const uint64_t prefix = load_prefix(name.begin, name.size());
    size_t slot = hash(name, prefix) >> shift_;
    while (slots_[slot].key >= 0) slot = (slot + 1) & (slots_.size() - 1);
    slots_[slot] = {prefix, uint32_t(2 * name.size() + key.in_feature_lists), int(names_.size() - 1)};
  }
}

__attribute__((always_inline)) inline int KeyTable::find(bool in_feature_lists, Bytes name) const {
  const uint64_t prefix = load_prefix(name.begin, name.size());
  for (size_t index = hash(name, prefix) >> shift_;; index = (index + 1) & (slots_.size() - 1)) {
    const Slot& slot = slots_[index];
    if (slot.key < 0) return -1;
    if (slot.prefix == prefix && slot.length_and_map == 2 * name.size() + in_feature_lists &&
        (name.size() <= 8 || !std::memcmp(names_[slot.key].data(), name.begin, name.size()))) {
      return slot.key;
    }
  }
}

std::vector<Stream> read_streams(const Plan& plan, const KeyTable& table, const Records& records, bool borrow_strings) {
  constexpr int64_t kSampleRows = 16, kMinBytesPerDecode = 128 << 10, kManyRows = 64, kManyBytesPerStream = 4 << 10;
  // There is a sentinel stream at each end. The first is the `previous` stream at the start of a record. The last
  // matches no key, so it stops the search in read_context_fast().
  static const Preamble kNeverMatches;
  std::vector<Stream> all_streams(plan.keys.size() + 2);
  Stream* const streams = all_streams.data() + 1;
  all_streams.back().preamble = &kNeverMatches;
  for (size_t i = 0; i < plan.keys.size(); ++i) {
    (streams[i] = make_stream(plan, plan.keys[i], records.count, borrow_strings)).preamble = &table.preambles[i];
  }
  const std::vector<Stream*> encoded = link_encoded_streams(plan, streams);
  const int64_t many_bytes = kManyBytesPerStream * encoded.size();
  int64_t decoded_rows = 0;
  for (int64_t row = 0, bytes = 0; row < records.count; bytes += records.lengths[row++]) {
    // Decoding has a fixed cost for each stream, so a table with many columns collects more bytes first.
    if (row == kSampleRows ||
        (bytes >= kMinBytesPerDecode && (row - decoded_rows >= kManyRows || bytes >= many_bytes))) {
      decode_rows(encoded, decoded_rows, row);
      if (row == kSampleRows) reserve_streams(all_streams, records, row);
      decoded_rows = row, bytes = 0;
    }
    // Shuffled records are far apart in memory, so the hardware prefetcher does not find them.
    if (row + 2 < records.count) {
      const Bytes next = records[row + 2];
      for (size_t i = 0; i < std::min<size_t>(next.size(), 2048); i += 64) __builtin_prefetch(next.begin + i);
    }
    Stream* previous = all_streams.data();
    const auto fast_path = [&](Bytes& map)
                               __attribute__((always_inline)) { previous = read_context_fast(previous, row, map); };
    for_each_map_entry(
        records[row], fast_path, [&](bool in_feature_lists, Bytes name, Bytes content) __attribute__((always_inline)) {
          const int key = table.find(in_feature_lists, name);
          if (key >= 0) {
            previous = previous->next = &streams[key];
            if (streams[key].kind != Kind::None) add_map_entry(streams[key], row, name, content);
          } else if (plan.strict) {
            throw mismatch(
                std::string("the spec has no such key in ") + (in_feature_lists ? "feature_lists" : "context"),
                name.text());
          }
        });
  }
  decode_rows(encoded, decoded_rows, records.count);
  for (Stream& stream : all_streams) {
    if (stream.kind == Kind::None) continue;
    skip_missing_rows(stream, records.count);
    finish_numbers(stream);
  }
  all_streams.erase(all_streams.begin());
  all_streams.pop_back();
  return all_streams;
}

}  // namespace seqrecords
