// Builds and searches the table of a vocabulary.
#include "lookup.h"

#include <algorithm>
#include <numeric>

namespace seqrecords {
namespace {

// A direct table may have this many entries for each value. It is then at most four times as large as a hash table.
constexpr uint64_t kMaxEntriesPerValue = 32, kMaxEntries = 1 << 25;
// A hash table is half empty. A small one is emptier, because each collision costs a mispredicted branch.
constexpr size_t kMinSlotsPerValue = 2, kMaxSlotsPerValue = 8, kSlotsInCache = 1 << 18;
// Values are processed in groups, so that their CPU cache misses overlap.
constexpr int64_t kGroupSize = 64, kPrefetchDistance = 256;

// The finalizer of SplitMix64, without its last shift, which changes only bits that the table does not use.
uint64_t mix(uint64_t word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  return (word ^ word >> 27) * 0x94D049BB133111EB;
}

// Returns `Slot::word` for a string. `readable` bytes from `text` on may be read.
uint64_t word_of(const char* text, int64_t size, int64_t readable) {
  uint64_t word = 0;
  if (size > 8) {
    for (int64_t i = 0; i < size - 8; i += 8) word = mix(word ^ load<uint64_t>(text + i));
    return word ^ load<uint64_t>(text + size - 8);
  }
  // The mask is shifted twice, because one shift by 64 bits would be undefined.
  if (readable >= 8) return load<uint64_t>(text) & ~(~uint64_t{0} << 4 * size << 4 * size);
  if (size) std::memcpy(&word, text, size);
  return word;
}

void check(const Values& values) {
  if (!values.are_strings()) {
    if (values.numbers.width != 8) throw Fault{"each integer must have 8 bytes"};
    return;
  }
  if (values.offsets.width != 8 || values.offsets.size < 1) throw Fault{"each string needs an offset"};
  const int64_t* offsets = values.offsets.as<int64_t>();
  if (offsets[0] < 0 || offsets[values.count()] > values.text.size ||
      !std::is_sorted(offsets, offsets + values.offsets.size)) {
    throw Fault{"a string lies outside its buffer"};
  }
}

Buffer copy_of(const void* data, size_t size) {
  Buffer copy(size);
  if (size) std::memcpy(copy.data(), data, size);
  return copy;
}

template <class Id>
Buffer make_direct_ids(View vocabulary, uint64_t lowest, size_t entries) {
  Buffer table(sizeof(Id) * entries);
  std::fill_n(table.as<Id>(), entries, kUnknownId);
  for (int64_t i = 0; i < vocabulary.size; ++i) table.as<Id>()[vocabulary.as<uint64_t>()[i] - lowest] = kFirstId + i;
  return table;
}

template <class Id>
void find_direct_ids(const Buffer& table, uint64_t lowest, View values, int64_t* ids) {
  const Id* const entries = table.as<Id>();
  const uint64_t *numbers = values.as<uint64_t>(), last = table.count<Id>() - 1;
  const auto entry = [&](int64_t i) { return entries + std::min(numbers[i] - lowest, last); };
  int64_t i = 0;
  for (; i < values.size - kPrefetchDistance; ++i) {
    __builtin_prefetch(entry(i + kPrefetchDistance));
    ids[i] = *entry(i);
  }
  for (; i < values.size; ++i) ids[i] = *entry(i);
}

}  // namespace

// Calls `visit(i, key, slot)` for each value. `slot` holds that value, or is the empty slot where it belongs.
template <bool kStrings, class Visit>
void LookupTable::for_each_slot(const Values& values, Visit visit) const {
  Slot* const slots = slots_.as<Slot>();
  const size_t slot_count = slots_.count<Slot>();
  const int64_t count = values.count(), text_size = values.text.size, *offsets = values.offsets.as<int64_t>();
  const char* const text = values.text.as<char>();
  const auto holds = [&](const Slot& slot, const Slot& key, int64_t i) {
    if (slot.word != key.word) return false;
    if (!kStrings) return true;
    const int64_t size = offsets[i + 1] - offsets[i];
    if (size <= 8) return slot.size == key.size;
    const int64_t* known = offsets_.as<int64_t>() + (slot.id - kFirstId);
    return known[1] - known[0] == size && !std::memcmp(text_.data() + known[0], text + offsets[i], size);
  };
  for (int64_t first = 0; first < count; first += kGroupSize) {
    Slot keys[kGroupSize];
    Slot* homes[kGroupSize];
    const int64_t group_size = std::min(count - first, kGroupSize);
    for (int64_t j = 0, i = first; j < group_size; ++j, ++i) {
      if constexpr (kStrings) {
        const int64_t size = offsets[i + 1] - offsets[i];
        keys[j] = {word_of(text + offsets[i], size, text_size - offsets[i]), uint32_t(size), 0};
      } else {
        keys[j] = {values.numbers.as<uint64_t>()[i], 0, 0};
      }
      homes[j] = slots + size_t(__uint128_t(mix(keys[j].word)) * slot_count >> 64);
      __builtin_prefetch(homes[j]);
    }
    for (int64_t j = 0; j < group_size; ++j) {
      Slot* slot = homes[j];
      while (slot->id && !holds(*slot, keys[j], first + j)) {
        if (++slot == slots + slot_count) slot = slots;
      }
      visit(first + j, keys[j], *slot);
    }
  }
}

LookupTable::LookupTable(const Values& vocabulary) : has_strings_(vocabulary.are_strings()) {
  check(vocabulary);
  const size_t count = vocabulary.count();
  if (count > UINT32_MAX - kFirstId) throw Fault{"a vocabulary has too many values"};
  if (!has_strings_ && try_direct_table(vocabulary)) return;
  slots_ = Buffer::zeros(sizeof(Slot) *
                         (1 + std::clamp(kSlotsInCache, kMinSlotsPerValue * count, kMaxSlotsPerValue * count)));
  const auto insert = [](int64_t i, const Slot& key, Slot& slot) {
    slot = {key.word, key.size, uint32_t(kFirstId + i)};
  };
  if (has_strings_) {
    offsets_ = copy_of(vocabulary.offsets.data, 8 * (count + 1));
    text_ = copy_of(vocabulary.text.data, offsets_.as<int64_t>()[count]);
    for_each_slot<true>(vocabulary, insert);
  } else {
    for_each_slot<false>(vocabulary, insert);
  }
}

bool LookupTable::try_direct_table(const Values& vocabulary) {
  const int64_t *numbers = vocabulary.numbers.as<int64_t>(), count = vocabulary.count();
  if (!count) return false;
  const auto [lowest, highest] = std::minmax_element(numbers, numbers + count);
  const uint64_t distance = uint64_t(*highest) - uint64_t(*lowest);
  if (distance >= std::min(kMaxEntriesPerValue * count, kMaxEntries)) return false;
  lowest_ = *lowest;
  has_short_ids_ = kFirstId + count - 1 <= UINT16_MAX;
  direct_ids_ = (has_short_ids_ ? make_direct_ids<uint16_t> : make_direct_ids<uint32_t>)(vocabulary.numbers, lowest_,
                                                                                         distance + 2);
  return true;
}

void LookupTable::find(const Values& values, View nulls, View out) const {
  check(values);
  const int64_t count = values.count();
  if (values.are_strings() != has_strings_) throw Fault{"the values have another type than the vocabulary"};
  if (nulls.data && nulls.size != count) throw Fault{"each value needs a flag"};
  if (out.width != 8 || out.size != count) throw Fault{"each value needs room for an id"};
  int64_t* const ids = const_cast<int64_t*>(out.as<int64_t>());
  const auto emit = [ids](int64_t i, const Slot&, const Slot& slot) { ids[i] = std::max(slot.id, kUnknownId); };
  if (direct_ids_) {
    (has_short_ids_ ? find_direct_ids<uint16_t> : find_direct_ids<uint32_t>)(direct_ids_, lowest_, values.numbers, ids);
  } else if (has_strings_) {
    for_each_slot<true>(values, emit);
  } else {
    for_each_slot<false>(values, emit);
  }
  const uint8_t* const flags = nulls.as<uint8_t>();
  for (int64_t i = 0; i < nulls.size; ++i) ids[i] = flags[i] ? 0 : ids[i];
}

Buffer find_repeats(const Values& strings) {
  constexpr int64_t kMaxStringBytes = 32, kMaxProbes = 8, kSampleSize = 4096, kMinRepeatsInSample = 32;
  struct Slot {
    uint64_t word;
    uint32_t size_plus_one;  // 0 in an empty slot.
    uint32_t position;
  };
  check(strings);
  const int64_t count = strings.count(), *offsets = strings.offsets.as<int64_t>();
  const char* const text = strings.text.as<char>();
  const int bits = std::min(17, 65 - __builtin_clzll(count | 1));
  const Buffer table = Buffer::zeros(sizeof(Slot) * ((size_t{1} << bits) + kMaxProbes));
  int64_t room = int64_t{1} << (bits - 1), repeats = 0;  // The table stays half empty.
  const auto find_or_add = [&](int64_t i, uint64_t word, Slot* slot) -> int64_t {
    const int64_t size = offsets[i + 1] - offsets[i];
    for (const Slot* end = slot + kMaxProbes; slot < end && size <= kMaxStringBytes; ++slot) {
      if (slot->word == word && slot->size_plus_one == size + 1 &&
          (size <= 8 || !std::memcmp(text + offsets[slot->position], text + offsets[i], size))) {
        ++repeats;
        return slot->position;
      }
      if (slot->size_plus_one) continue;
      if (room-- > 0 && i <= UINT32_MAX) *slot = {word, uint32_t(size + 1), uint32_t(i)};
      break;
    }
    return i;
  };
  Buffer result(8 * count);
  int64_t* const positions = result.as<int64_t>();
  int64_t first = 0;
  // If the first strings hardly repeat, as with ids, the search is not worth its time.
  for (; first < count && (first < kSampleSize || repeats >= kMinRepeatsInSample); first += kGroupSize) {
    uint64_t words[kGroupSize];
    Slot* homes[kGroupSize];
    const int64_t group_size = std::min(count - first, kGroupSize);
    for (int64_t j = 0, i = first; j < group_size; ++j, ++i) {
      const int64_t size = offsets[i + 1] - offsets[i];
      words[j] = size > kMaxStringBytes ? 0 : word_of(text + offsets[i], size, strings.text.size - offsets[i]);
      homes[j] = table.as<Slot>() + (mix(words[j]) >> (64 - bits));
      __builtin_prefetch(homes[j]);
    }
    for (int64_t j = 0; j < group_size; ++j) positions[first + j] = find_or_add(first + j, words[j], homes[j]);
  }
  if (first < count) std::iota(positions + first, positions + count, first);
  return result;
}

}  // namespace seqrecords
