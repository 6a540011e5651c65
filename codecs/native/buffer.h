// A growable byte buffer, aligned to 64 bytes, whose memory is recycled.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace seqrecords {

// Fast loops read and write in whole chunks, so they may touch this many bytes past the end of their data.
constexpr size_t kPadding = 64;

template <class T>
inline T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
inline void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) { extend(size); }
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer();

  static Buffer zeros(size_t size) {
    Buffer buffer(size);
    std::memset(buffer.data_, 0, size);
    return buffer;
  }

  explicit operator bool() const { return data_ != nullptr; }
  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }
  template <class T>
  size_t count() const {
    return size_ / sizeof(T);
  }

  void reserve(size_t size) {
    if (__builtin_expect(size + kPadding > capacity_, 0)) grow(size + kPadding);
  }
  // Appends `more` uninitialized bytes, and returns a pointer to the first one.
  uint8_t* extend(size_t more) {
    reserve(size_ + more);
    uint8_t* added = data_ + size_;
    size_ += more;
    return added;
  }
  template <class T>
  void push(T value) {
    store(extend(sizeof value), value);
  }
  // Does not allocate: the caller must have reserved `size` bytes.
  void resize(size_t size) { size_ = size; }

 private:
  void grow(size_t capacity);
  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    std::swap(start_offset_, other.start_offset_);
  }

  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
  size_t start_offset_ = 0;  // The distance from the start of the allocation to `data_`. See grow().
};

}  // namespace seqrecords
