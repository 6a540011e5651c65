// Turns varints into integers of any width, and floats with their residuals into doubles.
#include "numbers.h"

#include <algorithm>

#include "kernels.h"

namespace seqrecords {
namespace {

// The ends of the Features that are not decoded yet, and before them the end of the last one that is.
struct Ends {
  int64_t* begin;
  size_t count;

  int64_t& back() const { return begin[count - 1]; }
};

Ends take_new_ends(Stream& stream) {
  const size_t last = stream.in_feature_lists ? stream.time_step_ends.count<int64_t>() - 1 : stream.rows;
  const size_t first = std::exchange(stream.decoded_features, last);
  return {stream.feature_ends().as<int64_t>() + first, last + 1 - first};
}

void start_from_zero(Stream& stream, Ends ends) { stream.values.resize(ends.back() = 0); }

// Returns the number of varints in `stream.values`, and converts their ends into indexes of `stream.decoded`.
size_t count_varints(Stream& stream, Ends ends) {
  Buffer& bytes = stream.values;
  bytes.reserve(bytes.size() + kVarintPadding - kPadding);
  return kernels().count_varints(bytes.data(), bytes.size(), ends.begin, ends.count,
                                 stream.decoded.size() / stream.width());
}

size_t checked_count(int64_t count) {
  if (count < 0) throw_malformed();
  return count;
}

// Decodes a few varints at a time, and narrows them while they are in the fastest cache.
void get_narrow_integers(const Stream& stream, uint8_t* out) {
  constexpr size_t kPieceBytes = 1024, kMaxVarintBytes = 10;
  const IntType& type = stream.key->int_type;
  alignas(64) uint64_t wide[kPieceBytes + kPadding / 8];
  const uint8_t *pos = stream.values.data(), *const end = pos + stream.values.size();
  while (pos < end) {
    size_t size = std::min<size_t>(end - pos, kPieceBytes);
    while (pos[size - 1] > 127) {
      if (--size <= kPieceBytes - kMaxVarintBytes) throw_malformed();
    }
    const size_t count = checked_count(kernels().get_varints(pos, size, wide));
    if (kernels().narrow(wide, count, type.width, type.min, out) >> type.bits) {
      const int64_t value = *std::find_if(wide, wide + count, [&](uint64_t v) { return (v - type.min) >> type.bits; });
      throw mismatch(std::to_string(value) + " does not fit the type " + type.name, stream.key->name);
    }
    pos += size;
    out += count * type.width;
  }
}

void get_integers(Stream& stream, size_t count) {
  uint8_t* out = stream.decoded.extend(count * stream.width());
  if (stream.key->int_type.bits < 64) return get_narrow_integers(stream, out);
  const uint8_t* __restrict bytes = stream.values.data();
  uint64_t* __restrict values = reinterpret_cast<uint64_t*>(out);
  if (count == stream.values.size()) {  // Every varint is a single byte.
    std::copy_n(bytes, count, values);
  } else {
    checked_count(kernels().get_varints(bytes, stream.values.size(), values));
  }
}

// Returns whether each row from `first_row` has as many residuals as floats. The ends of both must count values.
bool has_all_residuals(Stream& stream, int64_t first_row) {
  // A time step without a kind may be an entry that has a residual but no float.
  if (!stream.missing_time_steps.empty()) return false;
  const int64_t *rows = stream.row_ends.as<int64_t>(), *time_steps = stream.time_step_ends.as<int64_t>();
  const auto floats_before = [&](int64_t row) { return time_steps ? time_steps[rows[row]] : rows[row]; };
  const int64_t* residuals_before = stream.residuals->row_ends.as<int64_t>();
  const int64_t difference = floats_before(first_row) - residuals_before[first_row];
  int64_t changes = 0;
  for (int64_t row = first_row + 1; row <= stream.rows; ++row) {
    changes |= (floats_before(row) - residuals_before[row]) ^ difference;
  }
  return !changes;
}

void count_floats(Ends ends, int64_t first) {
  for (size_t i = 0; i < ends.count; ++i) ends.begin[i] = first + (uint64_t(ends.begin[i]) >> 2);
}

void get_doubles(Stream& stream, int64_t first_row) {
  const float* floats = stream.values.as<float>();
  const size_t count = stream.values.count<float>();
  auto* doubles = reinterpret_cast<double*>(stream.decoded.extend(8 * count));
  if (!stream.residuals) {
    std::copy_n(floats, count, doubles);
    return;
  }
  Stream& residuals = *stream.residuals;
  const Ends ends = take_new_ends(residuals);
  const size_t residual_count = count_varints(residuals, ends);
  if (has_all_residuals(stream, first_row)) {
    checked_count(kernels().get_doubles(residuals.values.data(), residuals.values.size(), floats, doubles));
    std::fill_n(ends.begin, ends.count, residuals.decoded.count<int64_t>());
  } else {
    std::copy_n(floats, count, doubles);
    get_integers(residuals, residual_count);
  }
  start_from_zero(residuals, ends);
}

}  // namespace

void decode_numbers(Stream& stream, int64_t first_row) {
  const Ends ends = take_new_ends(stream);
  if (stream.is_double) {
    count_floats(ends, stream.decoded.count<double>());
    get_doubles(stream, first_row);
  } else {
    get_integers(stream, count_varints(stream, ends));
  }
  start_from_zero(stream, ends);
}

void finish_numbers(Stream& stream) {
  if (stream.kind == Kind::Bytes) return;
  const Ends ends{stream.feature_ends().as<int64_t>(), stream.feature_ends().count<int64_t>()};
  if (stream.kind == Kind::Float && !stream.is_double) return count_floats(ends, 0);
  stream.values = std::move(stream.decoded);
  ends.back() = stream.values.size() / stream.width();
}

}  // namespace seqrecords
