// Reads ranges of a local file.
#include "files.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace seqrecords {

int read_ranges(int descriptor, std::vector<FileRange>& ranges, uint8_t* out, size_t& filled) {
  constexpr size_t kMaxReadBytes = size_t{1} << 30;  // macOS refuses a read of 2 GB or more.
  for (FileRange& range : ranges) {
    while (range.size) {  // A read may return fewer bytes than the file has.
      const ssize_t count = pread(descriptor, out + filled, std::min(range.size, kMaxReadBytes), range.start);
      if (count < 0) return errno;
      if (count == 0) break;
      range.start += count;
      range.size -= count;
      filled += count;
    }
  }
  return 0;
}

}  // namespace seqrecords
