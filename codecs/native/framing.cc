// Writes and finds TFRecord frames.
#include "framing.h"

#include "checksum.h"

namespace seqrecords {
namespace {

bool is_valid_header(const uint8_t* pos) { return masked_crc(pos, 8) == load<uint32_t>(pos + 8); }

size_t find_next_header(const uint8_t* data, size_t pos, size_t size) {
  for (; pos + kHeaderBytes <= size; ++pos) {
    if (load<uint64_t>(data + pos) <= kMaxRecordBytes && is_valid_header(data + pos)) return pos;
  }
  return size;
}

}  // namespace

void write_header_and_footer(uint8_t* record, size_t size) {
  uint8_t* header = record - kHeaderBytes;
  store<uint64_t>(header, size);
  store(header + 8, masked_crc(header, 8));
  store(record + size, masked_crc(record, size));
}

Frames find_frames(const uint8_t* data, size_t size, bool at_eof, bool check_records) {
  Frames frames;
  size_t& pos = frames.consumed;
  const auto add = [&](int64_t length, size_t next) {
    frames.offsets.push<int64_t>(pos);
    frames.lengths.push(length);
    pos = next;
  };
  while (size - pos >= kHeaderBytes) {
    const uint64_t length = load<uint64_t>(data + pos);
    const bool valid = is_valid_header(data + pos);
    if (!valid || length > kMaxRecordBytes) {
      add(valid ? kTooLarge : kBadLengthCrc, find_next_header(data, pos + 1, size));
      continue;
    }
    const size_t frame_size = kHeaderBytes + length + kFooterBytes;
    if (frame_size > size - pos) {
      frames.next_frame_size = frame_size;
      break;
    }
    const uint8_t* record = data + pos + kHeaderBytes;
    const bool is_damaged = check_records && masked_crc(record, length) != load<uint32_t>(record + length);
    add(is_damaged ? kBadRecordCrc : int64_t(length), pos + frame_size);
  }
  if (at_eof && pos < size) add(kTruncated, size);
  return frames;
}

}  // namespace seqrecords
