// Parses the protobuf wire format of Example and SequenceExample, and rejects any other message.
//
// The tag 0x0A starts the length-delimited field number 1, and the tag 0x12 starts number 2.
#pragma once

#include <string_view>

#include "plan.h"

namespace seqrecords {

// A range of bytes that is followed by at least kPadding more readable bytes.
struct Bytes {
  const uint8_t* begin;
  const uint8_t* end;

  bool empty() const { return begin == end; }
  size_t size() const { return end - begin; }
  std::string_view text() const { return {reinterpret_cast<const char*>(begin), size()}; }
};

[[noreturn]] __attribute__((noinline, cold)) inline void throw_malformed() {
  throw Fault{"the record is neither a tf.train.Example nor a tf.train.SequenceExample"};
}

// Consumes the length-delimited field at the start of `from`, and returns its content. The caller checks the tag.
__attribute__((always_inline)) inline Bytes take_field(Bytes& from) {
  const uint8_t* pos = from.begin + 2;
  int64_t size = pos[-1];
  if (size > 127) {
    size = (size & 127) | int64_t{*pos & 127} << 7;
    for (int shift = 14; __builtin_expect(*pos++ > 127, 0); shift += 7) {
      if (shift > 35) throw_malformed();
      size |= int64_t{*pos & 127} << shift;
    }
  }
  if (size > from.end - pos) throw_malformed();
  from.begin = pos + size;
  return {pos, pos + size};
}

__attribute__((always_inline)) inline Bytes take_field(Bytes& from, uint8_t tag) {
  if (*from.begin != tag) throw_malformed();
  return take_field(from);
}

// Calls visit(in_feature_lists, key, content) for each Feature of the context and for each FeatureList. Before each
// context Feature it calls fast_path(map), which may consume complete map entries. Those are not visited.
template <class FastPath, class Visit>
__attribute__((always_inline)) inline void for_each_map_entry(Bytes record, FastPath&& fast_path, Visit&& visit) {
  while (!record.empty()) {
    const bool in_feature_lists = *record.begin == 0x12;
    Bytes map = take_field(record, in_feature_lists ? 0x12 : 0x0A);
    while (!map.empty()) {
      if (!in_feature_lists) {
        fast_path(map);
        if (map.empty()) break;
      }
      Bytes entry = take_field(map, 0x0A);
      Bytes key{entry.begin, entry.begin}, content = key;
      if (!entry.empty() && *entry.begin == 0x0A) key = take_field(entry);
      if (!entry.empty()) content = take_field(entry, 0x12);
      if (!entry.empty()) key = take_field(entry, 0x0A);  // Some writers put the key last.
      if (!entry.empty()) throw_malformed();
      visit(in_feature_lists, key, content);
    }
  }
}

// Replaces `feature` with the content of its list, and returns the kind of that list.
__attribute__((always_inline)) inline Kind unwrap_feature(Bytes& feature) {
  if (feature.empty()) return Kind::None;
  const uint8_t tag = *feature.begin;
  const Bytes list = take_field(feature);
  // The list must be the only field, be length-delimited, and have the field number 1, 2 or 3.
  if ((tag & 0xE7) != 2 || tag == 2 || !feature.empty()) throw_malformed();
  feature = list;
  return Kind(tag >> 3);
}

// Consumes and returns one string, one packed field of numbers, or one unpacked number, which other writers may use.
__attribute__((always_inline)) inline Bytes take_values(Bytes& list, Kind kind) {
  Bytes payload{list.begin + 1, list.begin + 1};
  if (__builtin_expect(*list.begin == 0x0A, 1)) {
    payload = take_field(list);
  } else {
    if (kind == Kind::Float && *list.begin == 0x0D) {
      payload.end += 4;
    } else if (kind == Kind::Int && *list.begin == 0x08) {
      while (*payload.end++ > 127 && payload.size() < 10) continue;
    }
    if (payload.empty() || payload.end > list.end) throw_malformed();
    list.begin = payload.end;
  }
  if (kind == Kind::Int ? payload.end[-1] > 127 : kind == Kind::Float && payload.size() % 4) throw_malformed();
  return payload;
}

inline const char* kind_name(Kind kind) {
  return kind == Kind::Bytes ? "a BytesList" : kind == Kind::Float ? "a FloatList" : "an Int64List";
}

}  // namespace seqrecords
