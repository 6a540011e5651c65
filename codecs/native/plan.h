// The native form of a plan, and the columns that the codec encodes and decodes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "buffer.h"

namespace seqrecords {

// These three enums must have the same numbers as in plan.py. A Kind's number is its field number in tf.train.Feature.
enum class Type { List, Struct, Int, Float, Double, Bytes, Decimal };
enum class Role { Values, Lengths, Exact, Nulls, Ignored };
enum class Kind { None, Bytes, Float, Int };

// The type to which an Int64List is decoded. It holds the 2^bits numbers from `min`, in `width` bytes each.
struct IntType {
  int width = 8;
  int bits = 64;
  int64_t min = 0;
  std::string name = {};
};

struct Node {
  Type type;
  std::vector<int> lists;  // The list nodes above this one, outermost first.
};

struct Key {
  std::string name;
  bool in_feature_lists;  // False if the key is in the context.
  Kind kind;
  Role role;
  int node;
  int level;  // For Lengths: the depth of the lists that it measures.
  IntType int_type = {};
};

struct Plan {
  std::vector<Node> nodes;  // Parents come before their children.
  std::vector<Key> keys;    // In the order that they are written.
  bool example;             // The records are tf.train.Example, which has no feature_lists.
  bool strict;              // A record with a key that is not in `keys` causes a Fault.
};

// All entries of one node, for a range of rows. `Array` is borrowed memory in the encoder, and owned in the decoder.
template <class Array>
struct Column {
  Array values;   // The numbers. For decimals, their nearest doubles.
  Array offsets;  // int64, one more than there are entries. They index a list's elements, or `text`.
  Array text;     // The bytes of strings, or the digits of decimals.
  Array nulls;    // One flag byte for each entry. May be absent if no entry is null.
};

// The exception for input that cannot be encoded or decoded.
struct Fault {
  std::string cause;
  std::string key = {};
  int64_t row = -1;
  bool mismatch = false;  // The record is valid protobuf, but does not match the plan.
};

inline Fault mismatch(std::string cause, std::string_view key) {
  return {std::move(cause), std::string(key), -1, true};
}

}  // namespace seqrecords
