// Recycles large allocations, because the page faults of new memory take longer than decoding into it.
#include "buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>

namespace seqrecords {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
// A shuffle frees its buffer of records at once, and then fills the next. The pool has room for one of the usual size.
constexpr size_t kMaxPoolBytes = size_t{256} << 20;
#ifdef SEQRECORDS_SANITIZE
constexpr size_t kMinPooledBytes = SIZE_MAX;  // No pooling: the sanitizers check only memory from malloc.
#else
constexpr size_t kMinPooledBytes = size_t{16} << 10;
#endif

// The pool has one free list for each power of two. The first bytes of a free allocation point to the next one.
// No thread ever waits for the lock, so a process still works if it was forked while another thread held the lock.
struct {
  std::mutex lock;
  void* free[64] = {};
  uint64_t last_used[64] = {};  // The value of `clock` when an allocation of each size was last released.
  uint64_t clock = 0;
  size_t bytes = 0;
} pool;

uint8_t* allocate(size_t capacity) {
  if (capacity >= kMinPooledBytes) {
    std::unique_lock<std::mutex> locked(pool.lock, std::try_to_lock);
    void*& head = pool.free[__builtin_ctzll(capacity)];
    if (locked && head) {
      pool.bytes -= capacity;
      return static_cast<uint8_t*>(std::exchange(head, load<void*>(head)));
    }
  }
  void* memory = nullptr;
  if (capacity >= kMinPooledBytes && capacity >= kHugePageBytes) {
    memory = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(memory, capacity, MADV_HUGEPAGE);
#endif
  } else if (posix_memalign(&memory, 64, capacity)) {
    throw std::bad_alloc();
  }
  return static_cast<uint8_t*>(memory);
}

void return_to_system(void* memory, size_t capacity) {
  if (capacity >= kMinPooledBytes && capacity >= kHugePageBytes) {
    munmap(memory, capacity);
  } else {
    std::free(memory);
  }
}

// If the pool is full, the sizes that were used longest ago make room. Otherwise the buffers of an earlier job, which
// nothing asks for again, could fill the pool for good.
void release(uint8_t* memory, size_t capacity) {
  while (capacity >= kMinPooledBytes && capacity <= kMaxPoolBytes) {
    std::unique_lock<std::mutex> locked(pool.lock, std::try_to_lock);
    if (!locked) break;
    const int size = __builtin_ctzll(capacity);
    pool.last_used[size] = ++pool.clock;
    if (pool.bytes + capacity <= kMaxPoolBytes) {
      pool.bytes += capacity;
      store(memory, std::exchange(pool.free[size], memory));
      return;
    }
    int oldest = size;
    for (int other = 0; other < 64; ++other) {
      if (pool.free[other] && pool.last_used[other] < pool.last_used[oldest]) oldest = other;
    }
    if (oldest == size) break;
    void* evicted = std::exchange(pool.free[oldest], load<void*>(pool.free[oldest]));
    pool.bytes -= size_t{1} << oldest;
    locked.unlock();
    return_to_system(evicted, size_t{1} << oldest);
  }
  return_to_system(memory, capacity);
}

}  // namespace

Buffer::~Buffer() { release(data_ - start_offset_, capacity_ + start_offset_); }

void Buffer::grow(size_t capacity) {
  if (capacity >> 48) throw std::bad_alloc();
  Buffer grown;
  const size_t rounded = size_t{1} << (64 - __builtin_clzll(capacity - 1));
  // Dozens of buffers are filled at the same time. If they all started at the same offset in a page, they would evict
  // each other from the CPU cache. So large buffers start at varying offsets.
  static thread_local size_t counter = 0;
  const size_t offset_choices = rounded < kMinPooledBytes ? 1 : std::min<size_t>(64, (rounded - capacity) / 64 + 1);
  uint8_t* const memory = allocate(rounded);
  grown.start_offset_ = 64 * ((counter += 11) % offset_choices);
  grown.data_ = memory + grown.start_offset_;
  grown.capacity_ = rounded - grown.start_offset_;
  grown.size_ = size_;
  if (size_) std::memcpy(grown.data_, data_, size_);
  swap(grown);
}

}  // namespace seqrecords
