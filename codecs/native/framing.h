// Writes and finds TFRecord frames. A frame is: length, CRC of the length, record, CRC of the record.
#pragma once

#include "buffer.h"

namespace seqrecords {

constexpr size_t kHeaderBytes = 12, kFooterBytes = 4;
constexpr int64_t kMaxRecordBytes = INT32_MAX;  // Protobuf's limit.

// The negative values that replace the length in Frames::lengths if a frame has no valid record.
enum FrameError : int64_t { kBadRecordCrc = -1, kBadLengthCrc = -2, kTruncated = -3, kTooLarge = -4 };

// Fills in the header before `record` and the footer after it.
void write_header_and_footer(uint8_t* record, size_t size);

struct Frames {
  Buffer offsets{0};           // int64: where each frame starts.
  Buffer lengths{0};           // int64: the length of each record, or a FrameError.
  size_t consumed = 0;         // How many bytes of the data these frames cover.
  size_t next_frame_size = 0;  // The size of the incomplete frame at `consumed`, or 0 if its header is incomplete.
};

// Finds and checks the frames in `data`. Unless `at_eof`, an incomplete frame at the end is left for the next call.
// After a damaged length, the start of the next frame is unknown, so everything up to the next valid header counts as
// one damaged frame.
// Without `check_records`, only the checksums of the lengths are checked.
Frames find_frames(const uint8_t* data, size_t size, bool at_eof, bool check_records = true);

}  // namespace seqrecords
