// A libFuzzer target for all native code that reads untrusted bytes: framing, decoder, survey and decimals.
//
// The first byte of an input selects the Mode, the second byte holds settings for that mode, and the rest is the data.
// For the decoder and the survey, the data is a sequence of length-delimited protobuf fields, one for each record.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <random>

#include "checksum.h"
#include "cpu.h"
#include "decimal.h"
#include "decoder.h"
#include "framing.h"
#include "survey.h"

#define REQUIRE(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s does not hold\n", __LINE__, #condition), std::abort()

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace seqrecords {
namespace {

enum Mode { kFraming, kRecords, kDecimal, kModeCount };

const std::vector<Plan> kPlans = {
#include "plans.inc"  // seeds.py generates this file from real seqcodecs plans.
};

// Copies `data` with exactly the padding that Buffer guarantees, so that AddressSanitizer detects any read beyond it.
std::vector<uint8_t> padded(std::string_view data, uint8_t fill) {
  std::vector<uint8_t> copy(data.size() + kPadding, fill);
  std::copy(data.begin(), data.end(), copy.begin());
  return copy;
}

bool same_bytes(const Buffer& a, const Buffer& b) {
  return bool(a) == bool(b) && a.size() == b.size() && (!a.size() || !std::memcmp(a.data(), b.data(), a.size()));
}

struct Field {
  char tag;
  std::string content;
};

// Returns false unless `data` consists only of length-delimited fields.
bool parse_fields(std::string_view data, std::vector<Field>& fields) {
  while (data.size() >= 2 && (data[0] & 7) == 2) {
    const size_t header_size = data[1] & 128 ? 3 : 2;
    if (data.size() < header_size) break;
    const size_t size = header_size == 2 ? data[1] : (data[1] & 127) | uint8_t(data[2]) << 7;
    if (size > data.size() - header_size) break;
    fields.push_back({data[0], std::string(data.substr(header_size, size))});
    data.remove_prefix(header_size + size);
  }
  return data.empty();
}

// Changes one field at a random depth, and fixes the lengths of the fields that contain it. Mutations of single bytes
// would almost never keep those lengths valid.
std::string mutate(std::string data, std::minstd_rand& random) {
  std::vector<Field> fields;
  if (!parse_fields(data, fields) || fields.empty() || random() % 24 == 0) {
    const size_t size = data.size();
    data.resize(size + 80);
    data.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(data.data()), size, data.size()));
    return data;
  }
  const size_t index = random() % fields.size(), other = random() % fields.size(), mutation = random() % 24;
  if (mutation == 0) fields.erase(fields.begin() + index);
  if (mutation == 1) fields.insert(fields.begin() + other, Field(fields[index]));
  if (mutation == 2) std::swap(fields[index], fields[other]);
  if (mutation == 3) fields[index].content.clear();
  if (mutation > 3) fields[index].content = mutate(fields[index].content, random);
  data.clear();
  for (const auto& [tag, content] : fields) {
    const size_t size = content.size();
    data += size < 128 ? std::string{tag, char(size)} : std::string{tag, char(size | 128), char(size >> 7)};
    data += content;
  }
  return data;
}

void fuzz_framing(std::string_view input, uint8_t settings) {
  std::vector<uint8_t> data(input.begin(), input.end());
  // A fuzzer cannot guess checksums. So one setting gives each header a correct CRC, even if its length is wrong.
  for (uint64_t pos = 0; settings & 2 && pos + kHeaderBytes <= data.size();) {
    store(&data[pos + 8], masked_crc(&data[pos], 8));
    pos += kHeaderBytes + std::min<uint64_t>(load<uint64_t>(&data[pos]), data.size()) + kFooterBytes;
  }
  const bool at_eof = settings & 1;
  portable_only = true;
  const Frames portable = find_frames(data.data(), data.size(), at_eof);
  portable_only = false;
  const Frames frames = find_frames(data.data(), data.size(), at_eof);
  REQUIRE(same_bytes(frames.offsets, portable.offsets) && same_bytes(frames.lengths, portable.lengths));
  REQUIRE(at_eof ? frames.consumed == data.size() : frames.consumed <= data.size());
  for (size_t i = 0, count = frames.lengths.count<int64_t>(); i < count; ++i) {
    const int64_t start = frames.offsets.as<int64_t>()[i], length = frames.lengths.as<int64_t>()[i];
    const int64_t end = i + 1 < count ? frames.offsets.as<int64_t>()[i + 1] : frames.consumed;
    REQUIRE(start < end && (i || !start));
    if (length < 0) continue;
    REQUIRE(size_t(end - start) == kHeaderBytes + length + kFooterBytes);
    std::vector<uint8_t> rewritten(data.begin() + start, data.begin() + end);
    write_header_and_footer(rewritten.data() + kHeaderBytes, length);
    REQUIRE(std::equal(rewritten.begin(), rewritten.end(), data.begin() + start));
  }
}

// Checks the sizes and offsets of the columns, because Python and Arrow use them without checking them again.
void require_consistent(const Plan& plan, const std::vector<Column<Buffer>>& columns, size_t rows) {
  for (size_t i = 0; i < plan.nodes.size(); ++i) {
    const Node& node = plan.nodes[i];
    const Column<Buffer>& column = columns[i];
    const Buffer* parent_offsets = node.lists.empty() ? nullptr : &columns[node.lists.back()].offsets;
    const size_t entries = parent_offsets ? parent_offsets->as<int64_t>()[parent_offsets->count<int64_t>() - 1] : rows;
    REQUIRE(!column.nulls || column.nulls.size() == entries);
    if (node.type == Type::List || node.type == Type::Bytes || column.offsets) {
      const int64_t* offsets = column.offsets.as<int64_t>();
      REQUIRE(column.offsets.count<int64_t>() == entries + 1);
      REQUIRE(offsets[0] == 0 && std::is_sorted(offsets, offsets + entries + 1));
      REQUIRE(node.type == Type::List || size_t(offsets[entries]) == column.text.size());
    }
    for (const Key& key : plan.keys) {
      if (key.role != Role::Values || size_t(key.node) != i || node.type == Type::Bytes) continue;
      REQUIRE(column.values.size() == entries * (node.type == Type::Float ? 4 : key.int_type.width));
    }
  }
}

// Decodes one record for each field. Returns no value if the decoder rejects the records.
std::optional<std::vector<Column<Buffer>>> try_decode(const Plan& plan, const std::vector<Field>& fields,
                                                      bool portable) {
  std::vector<std::vector<uint8_t>> memory;
  std::vector<uint64_t> addresses;
  std::vector<int64_t> lengths;
  for (const Field& field : fields) {
    // The padding after a record differs between the portable run and the SIMD run. It must not change the result.
    addresses.push_back(uint64_t(memory.emplace_back(padded(field.content, portable ? 0x0A : 0xFF)).data()));
    lengths.push_back(field.content.size());
  }
  const Records records{addresses.data(), lengths.data(), int64_t(fields.size())};
  portable_only = portable;
  try {
    if (portable) survey(records);
  } catch (const Fault& fault) {
    REQUIRE(fault.row >= 0 && fault.row < records.count);
  }
  try {
    return decode(plan, KeyTable(plan), records);
  } catch (const Fault&) {
    return {};
  }
}

void fuzz_records(std::string_view input, uint8_t settings) {
  const Plan& plan = kPlans[settings % kPlans.size()];
  std::vector<Field> fields;
  parse_fields(input, fields);
  const auto fast = try_decode(plan, fields, false), portable = try_decode(plan, fields, true);
  REQUIRE(bool(fast) == bool(portable));
  if (!fast) return;
  require_consistent(plan, *fast, fields.size());
  for (size_t i = 0; i < fast->size(); ++i) {
    const Column<Buffer>&a = (*fast)[i], &b = (*portable)[i];
    REQUIRE(same_bytes(a.values, b.values) && same_bytes(a.offsets, b.offsets) && same_bytes(a.text, b.text) &&
            same_bytes(a.nulls, b.nulls));
  }
}

// The input is used as the text of a decimal. If it is not a number, its first eight bytes are used as a double.
void fuzz_decimal(std::string_view input, uint8_t settings) {
  constexpr int kPrecisions[] = {9, 18, 38, 76};
  const int width = 4 << (settings & 3), precision = kPrecisions[settings & 3], scale = (settings >> 2) * 2 - 40;
  double value = load<double>(padded(input, 0).data());
  nearest_double(input, value);
  const int64_t offsets[] = {0, int64_t(input.size())};
  Buffer unscaled;
  try {
    unscaled = parse_decimals({&value, offsets, input.data(), nullptr}, 1, width, precision, scale);
  } catch (const Fault&) {
    return;
  }
  const Column<Buffer> formatted = format_decimals(unscaled.data(), 1, width, scale, nullptr);
  const Column<const void*> formatted_view{formatted.values.data(), formatted.offsets.data(), formatted.text.data(),
                                           nullptr};
  REQUIRE(same_bytes(unscaled, parse_decimals(formatted_view, 1, width, precision, scale)));
}

}  // namespace
}  // namespace seqrecords

using namespace seqrecords;

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  std::minstd_rand random(seed);
  if (size < 2 || data[0] % kModeCount != kRecords || random() % 16 == 0) return LLVMFuzzerMutate(data, size, max_size);
  const std::string changed = mutate(std::string(data + 2, data + size), random);
  return std::copy_n(changed.begin(), std::min(changed.size(), max_size - 2), data + 2) - data;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr void (*kTargets[kModeCount])(std::string_view, uint8_t) = {fuzz_framing, fuzz_records, fuzz_decimal};
  if (size >= 2) kTargets[data[0] % kModeCount]({reinterpret_cast<const char*>(data + 2), size - 2}, data[1]);
  return 0;
}
