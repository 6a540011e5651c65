// The Python module seqcodecs._native. Its interface is documented in _native.pyi.
#include <Python.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <memory>

#include "checksum.h"
#include "cpu.h"
#include "decimal.h"
#include "decoder.h"
#include "encoder.h"
#include "framing.h"
#include "grouping/grouping.h"
#include "kernels.h"
#include "padding.h"
#include "preprocess/lookup.h"
#include "preprocess/standardize.h"
#include "storage/files.h"
#include "strings/cells.h"
#include "survey.h"

namespace seqrecords {
namespace {

PyObject *fault_type, *buffer_type;

// Thrown when a call to Python's C API has failed and has already set the Python exception.
struct PythonError {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using OwnedRef = std::unique_ptr<PyObject, Decref>;

template <class T>
T checked(T result) {
  if (!result) throw PythonError{};
  return result;
}

template <class Work>
auto without_gil(Work work) {
  const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(PyEval_SaveThread(),
                                                                                 PyEval_RestoreThread);
  return work();
}

// Taking the GIL again can take long, so it is released only for much work.
template <class Work>
auto without_gil_if(bool is_much, Work work) {
  return is_much ? without_gil(work) : work();
}

template <class Visit>
void for_each(PyObject* list, Visit visit) {
  const Py_ssize_t size = PyList_Size(list);
  checked(size >= 0);
  for (Py_ssize_t i = 0; i < size; ++i) visit(checked(PyList_GetItem(list, i)));
}

void append(const OwnedRef& list, PyObject* item) {
  checked(PyList_Append(list.get(), OwnedRef(checked(item)).get()) == 0);
}

// Borrows the memory of Python objects through the buffer protocol, and releases it in the destructor.
class BufferBorrower {
 public:
  ~BufferBorrower() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }
  View operator()(PyObject* object, int flags = PyBUF_ND) {
    if (object == Py_None) return {};
    Py_buffer& view = views_.emplace_back();
    checked(PyObject_GetBuffer(object, &view, flags) == 0);
    return {view.buf, view.len / view.itemsize, int(view.itemsize)};
  }
  Records records(PyObject* addresses, PyObject* lengths) {
    const View address_view = (*this)(addresses), length_view = (*this)(lengths);
    if (address_view.width != 8 || length_view.width != 8 || address_view.size != length_view.size) {
      throw Fault{"each record needs an address and a length"};
    }
    return {address_view.as<uint64_t>(), length_view.as<int64_t>(), address_view.size};
  }

 private:
  std::deque<Py_buffer> views_;
};

struct BufferObject {
  PyObject_HEAD Buffer buffer;
  bool holds_objects;  // The buffer is an array of references, which it owns.
};

// Moves the buffer into a new Python object. Returns None for an unallocated buffer.
PyObject* wrap(Buffer& buffer) {
  if (!buffer) Py_RETURN_NONE;
  PyObject* object = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(buffer_type), 0);
  if (object) new (&reinterpret_cast<BufferObject*>(object)->buffer) Buffer(std::move(buffer));
  return object;
}

PyObject* wrap(Column<Buffer>& column) {
  return Py_BuildValue("NNNN", wrap(column.values), wrap(column.offsets), wrap(column.text), wrap(column.nulls));
}

// Adds or, with a negative count, removes many references in one step. It must not remove the object's last one.
void add_references(PyObject* object, Py_ssize_t count) { Py_SET_REFCNT(object, Py_REFCNT(object) + count); }

void free_buffer(PyObject* self) {
  auto& [head, buffer, holds_objects] = *reinterpret_cast<BufferObject*>(self);
  PyObject **cell = buffer.as<PyObject*>(), **const end = cell + (holds_objects ? buffer.count<PyObject*>() : 0);
  while (cell < end) {
    PyObject* const object = *cell;
    PyObject** const first = cell;
    while (++cell < end && *cell == object) continue;  // Padding makes long runs of one object.
    if (object && cell - first > 1) add_references(object, 1 - (cell - first));
    Py_XDECREF(object);
  }
  buffer.~Buffer();
  PyObject_Free(self);
  Py_DECREF(buffer_type);
}

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Buffer& buffer = reinterpret_cast<BufferObject*>(self)->buffer;
  return PyBuffer_FillInfo(view, self, buffer.data(), buffer.size(), 0, flags);
}

struct CompiledPlan {
  explicit CompiledPlan(Plan from) : plan(std::move(from)), table(plan) {}
  const Plan plan;
  const KeyTable table;
};

const CompiledPlan& plan_from_capsule(PyObject* capsule) {
  return *static_cast<CompiledPlan*>(checked(PyCapsule_GetPointer(capsule, "plan")));
}

PyObject* py_compile(PyObject* args) {
  PyObject *nodes, *keys;
  int example, strict;
  checked(PyArg_ParseTuple(args, "OOpp", &nodes, &keys, &example, &strict));
  Plan plan{{}, {}, bool(example), bool(strict)};
  for_each(nodes, [&](PyObject* item) {
    int type, parent_list;
    checked(PyArg_ParseTuple(item, "ii", &type, &parent_list));
    Node node{Type(type), {}};
    if (parent_list >= 0) (node.lists = plan.nodes.at(parent_list).lists).push_back(parent_list);
    plan.nodes.push_back(std::move(node));
  });
  for_each(keys, [&](PyObject* item) {
    const char *name, *type_name = "";
    Py_ssize_t size;
    int in_feature_lists, kind, role, node, level, width = 8, bits = 64;
    long long min = 0;
    checked(PyArg_ParseTuple(item, "s#piiii|iiLs", &name, &size, &in_feature_lists, &kind, &role, &node, &level, &width,
                             &bits, &min, &type_name));
    plan.keys.push_back({std::string(name, size),
                         bool(in_feature_lists),
                         Kind(kind),
                         Role(role),
                         node,
                         level,
                         {width, bits, min, type_name}});
  });
  return PyCapsule_New(new CompiledPlan(std::move(plan)), "plan",
                       [](PyObject* self) { delete &plan_from_capsule(self); });
}

PyObject* py_encode(PyObject* args) {
  PyObject *plan, *list;
  long long rows;
  checked(PyArg_ParseTuple(args, "OOL", &plan, &list, &rows));
  BufferBorrower borrow;
  std::vector<Column<View>> columns;
  for_each(list, [&](PyObject* item) {
    PyObject *values, *offsets, *text, *nulls;
    checked(PyArg_ParseTuple(item, "OOOO", &values, &offsets, &text, &nulls));
    columns.push_back({borrow(values), borrow(offsets), borrow(text), borrow(nulls)});
  });
  const CompiledPlan& compiled = plan_from_capsule(plan);
  Encoded out = without_gil([&] { return encode(compiled.plan, columns, rows); });
  return Py_BuildValue("NNNLN", wrap(out.bytes), wrap(out.offsets), wrap(out.checksums), (long long)out.exact_bytes,
                       PyBool_FromLong(out.overflowed));
}

PyObject* py_decode(PyObject* args) {
  PyObject *plan, *addresses, *lengths;
  int borrow_strings = false;
  checked(PyArg_ParseTuple(args, "OOO|p", &plan, &addresses, &lengths, &borrow_strings));
  BufferBorrower borrow;
  const Records records = borrow.records(addresses, lengths);
  const CompiledPlan& compiled = plan_from_capsule(plan);
  OwnedRef list(checked(PyList_New(0)));
  for (auto& column : without_gil([&] { return decode(compiled.plan, compiled.table, records, borrow_strings); })) {
    append(list, wrap(column));
  }
  return list.release();
}

PyObject* py_survey(PyObject* args) {
  PyObject *addresses, *lengths;
  checked(PyArg_ParseTuple(args, "OO", &addresses, &lengths));
  BufferBorrower borrow;
  const Records records = borrow.records(addresses, lengths);
  OwnedRef list(checked(PyList_New(0)));
  for (const auto& [key, stats] : without_gil([&] { return survey(records); })) {
    using N = Py_ssize_t;
    append(list, Py_BuildValue("y#Ninn(nn)(nn)", key.second.data(), N(key.second.size()), PyBool_FromLong(key.first),
                               stats.kinds, N(stats.rows), N(stats.bytes), N(stats.time_steps.min),
                               N(stats.time_steps.max), N(stats.values.min), N(stats.values.max)));
  }
  return list.release();
}

PyObject* py_split(PyObject* args) {
  PyObject* object;
  int at_eof, check_records = true;
  checked(PyArg_ParseTuple(args, "Op|p", &object, &at_eof, &check_records));
  BufferBorrower borrow;
  const View data = borrow(object);
  Frames frames =
      without_gil([&] { return find_frames(data.as<uint8_t>(), data.size * data.width, at_eof, check_records); });
  return Py_BuildValue("NNnn", wrap(frames.offsets), wrap(frames.lengths), Py_ssize_t(frames.consumed),
                       Py_ssize_t(frames.next_frame_size));
}

PyObject* py_read_ranges(PyObject* args) {
  PyObject *memory, *starts, *sizes;
  int descriptor;
  checked(PyArg_ParseTuple(args, "iOO!O!", &descriptor, &memory, &PyList_Type, &starts, &PyList_Type, &sizes));
  BufferBorrower borrow;
  const View out = borrow(memory, PyBUF_ND | PyBUF_WRITABLE);
  size_t room = out.size * out.width, filled = 0;
  std::vector<FileRange> ranges;
  for_each(starts, [&](PyObject* start) {
    const size_t size = PyLong_AsSize_t(checked(PyList_GetItem(sizes, ranges.size())));
    ranges.push_back({PyLong_AsLongLong(start), size});
    checked(!PyErr_Occurred());
    if (size > room) throw Fault{"the ranges must fit in the memory"};
    room -= size;
  });
  const auto read = [&] { return read_ranges(descriptor, ranges, const_cast<uint8_t*>(out.as<uint8_t>()), filled); };
  while (const int error = without_gil(read)) {
    errno = error;
    if (error != EINTR) return PyErr_SetFromErrno(PyExc_OSError);
    checked(PyErr_CheckSignals() == 0);
  }
  return PyLong_FromSize_t(filled);
}

PyObject* py_masked_crc(PyObject* object) {
  BufferBorrower borrow;
  const View data = borrow(object);
  const size_t size = data.size * data.width;
  return PyLong_FromUnsignedLong(without_gil_if(size >= 1 << 20, [&] { return masked_crc(data.as<uint8_t>(), size); }));
}

PyObject* py_allocate(PyObject* size) {
  const size_t bytes = PyLong_AsSize_t(size);
  checked(!PyErr_Occurred());
  Buffer buffer(bytes);
  return wrap(buffer);
}

// Returns the length of the longest string in a buffer in which each string follows its length as a uint32.
PyObject* py_longest_string(PyObject* args) {
  PyObject* strings;
  checked(PyArg_ParseTuple(args, "O", &strings));
  BufferBorrower borrow;
  const View data = borrow(strings);
  uint32_t longest = 0, length = 0;
  for (int64_t position = 0; position + 4 <= int64_t(data.size); position += int64_t{4} + length) {
    std::memcpy(&length, data.as<uint8_t>() + position, 4);
    longest = std::max(longest, length);
  }
  return PyLong_FromUnsignedLong(longest);
}

PyObject* py_classes_of(PyObject* values) {
  const OwnedRef iterator(checked(PyObject_GetIter(values)));
  OwnedRef classes(checked(PySet_New(nullptr)));
  PyTypeObject* previous = nullptr;
  while (const OwnedRef value{PyIter_Next(iterator.get())}) {
    if (Py_TYPE(value.get()) == previous) continue;
    previous = Py_TYPE(value.get());
    checked(PySet_Add(classes.get(), reinterpret_cast<PyObject*>(previous)) == 0);
  }
  checked(!PyErr_Occurred());
  return classes.release();
}

PyObject* py_spell_decimals(PyObject* args) {
  PyObject *unscaled, *nulls;
  int width, scale;
  checked(PyArg_ParseTuple(args, "OiiO", &unscaled, &width, &scale, &nulls));
  BufferBorrower borrow;
  const View data = borrow(unscaled), mask = borrow(nulls);
  auto column = without_gil(
      [&] { return format_decimals(data.as<uint8_t>(), data.size / width, width, scale, mask.as<uint8_t>()); });
  return wrap(column);
}

PyObject* py_parse_decimals(PyObject* args) {
  PyObject *values, *offsets, *text;
  int width, precision, scale;
  checked(PyArg_ParseTuple(args, "OOOiii", &values, &offsets, &text, &width, &precision, &scale));
  BufferBorrower borrow;
  const View doubles = borrow(values);
  const Column<const void*> column{doubles.data, borrow(offsets).data, borrow(text).data, nullptr};
  Buffer out = without_gil([&] { return parse_decimals(column, doubles.size, width, precision, scale); });
  return wrap(out);
}

PyObject* py_copy_records(PyObject* args) {
  PyObject *addresses, *lengths;
  checked(PyArg_ParseTuple(args, "OO", &addresses, &lengths));
  BufferBorrower borrow;
  const Records records = borrow.records(addresses, lengths);
  Buffer out = without_gil([&] { return copy_records(records.addresses, records.lengths, records.count); });
  return wrap(out);
}

PyObject* py_take_turns(PyObject* args) {
  PyObject *weight_array, *credit_array;
  Py_ssize_t count;
  checked(PyArg_ParseTuple(args, "OOn", &weight_array, &credit_array, &count));
  BufferBorrower borrow;
  const View weights = borrow(weight_array), credits = borrow(credit_array, PyBUF_ND | PyBUF_WRITABLE);
  if (weights.width != 8 || credits.width != 8 || weights.size != credits.size || weights.size < 1 || count < 0) {
    throw Fault{"each source needs a weight and a credit"};
  }
  Buffer turns(count * sizeof(uint16_t));
  without_gil([&] {
    take_turns(weights.as<int64_t>(), const_cast<int64_t*>(credits.as<int64_t>()), weights.size, turns.as<uint16_t>(),
               count);
  });
  return wrap(turns);
}

PyObject* py_group_rows(PyObject* args) {
  PyObject *length_array, *label_array;
  int capacity, max_rows;
  checked(PyArg_ParseTuple(args, "OiiO", &length_array, &capacity, &max_rows, &label_array));
  BufferBorrower borrow;
  const View lengths = borrow(length_array), labels = borrow(label_array, PyBUF_ND | PyBUF_WRITABLE);
  if (lengths.width != 4 || labels.width != 2 || lengths.size != labels.size || capacity < 1 || max_rows < 0) {
    throw Fault{"each row needs a length and a label"};
  }
  const Run run = without_gil([&] {
    uint16_t* out = const_cast<uint16_t*>(labels.as<uint16_t>());
    return max_rows ? group_batches(lengths.as<int32_t>(), lengths.size, capacity, max_rows, out)
                    : group_packs(lengths.as<int32_t>(), lengths.size, capacity, out);
  });
  return Py_BuildValue("LL", (long long)run.rows, (long long)run.groups);
}

PyObject* py_number_segments(PyObject* args) {
  PyObject *segment_array, *pack_array;
  checked(PyArg_ParseTuple(args, "OO", &segment_array, &pack_array));
  BufferBorrower borrow;
  const View segments = borrow(segment_array), packs = borrow(pack_array);
  const auto rises = [](View view) {
    const int64_t* offsets = view.as<int64_t>();
    return view.width == 8 && view.size && !offsets[0] && std::is_sorted(offsets, offsets + view.size);
  };
  if (!rises(segments) || !rises(packs) || packs.as<int64_t>()[packs.size - 1] != segments.size - 1) {
    throw Fault{"the offsets must rise from 0, and the packs must have all segments"};
  }
  const size_t bytes = segments.as<int64_t>()[segments.size - 1] * sizeof(int32_t);
  Buffer ids(bytes), positions(bytes);
  without_gil([&] {
    number_segments(segments.as<int64_t>(), packs.as<int64_t>(), packs.size - 1, ids.as<int32_t>(),
                    positions.as<int32_t>());
  });
  return Py_BuildValue("NN", wrap(ids), wrap(positions));
}

PyObject* py_zero_nulls(PyObject* args) {
  PyObject *numbers, *flags;
  checked(PyArg_ParseTuple(args, "OO", &numbers, &flags));
  BufferBorrower borrow;
  const View values = borrow(numbers), nulls = borrow(flags);
  if (values.size != nulls.size) throw Fault{"each value needs a flag"};
  Buffer out = without_gil([&] { return zero_nulls(values.data, nulls.as<uint8_t>(), values.size, values.width); });
  return wrap(out);
}

PyObject* py_widen_offsets(PyObject* args) {
  PyObject *array, *flags;
  checked(PyArg_ParseTuple(args, "OO", &array, &flags));
  BufferBorrower borrow;
  const View offsets = borrow(array), nulls = borrow(flags);
  if (offsets.size < 1 || offsets.width < 4 || (nulls.data && nulls.size != offsets.size - 1)) {
    throw Fault{"each list needs an offset and a flag"};
  }
  Buffer out =
      without_gil([&] { return widen_offsets(offsets.data, offsets.size, offsets.width, nulls.as<uint8_t>()); });
  return wrap(out);
}

PyObject* py_cut_offsets(PyObject* args) {
  PyObject *array, *list;
  checked(PyArg_ParseTuple(args, "OO", &array, &list));
  BufferBorrower borrow;
  const View offsets = borrow(array);
  std::vector<int64_t> edges;
  OwnedRef edge_offsets(checked(PyList_New(0)));
  for_each(list, [&](PyObject* item) {
    const int64_t edge = PyLong_AsLongLong(item);
    if (offsets.width != 8 || edge >= offsets.size || (edges.empty() ? edge != 0 : edge < edges.back())) {
      throw Fault{"the edges must rise from 0, within the offsets"};
    }
    edges.push_back(edge);
    append(edge_offsets, PyLong_FromLongLong(offsets.as<int64_t>()[edge]));
  });
  Buffer out = without_gil_if(offsets.size >= 1 << 15, [&] { return cut_offsets(offsets.as<int64_t>(), edges); });
  return Py_BuildValue("NO", wrap(out), edge_offsets.get());
}

Group parse_group(PyObject* tuple, BufferBorrower& borrow) {
  PyObject *dimensions, *arrays;
  checked(PyArg_ParseTuple(tuple, "OO", &dimensions, &arrays));
  Group group;
  for_each(dimensions, [&](PyObject* item) {
    PyObject* offsets;
    long long size, multiple;
    checked(PyArg_ParseTuple(item, "OLL", &offsets, &size, &multiple));
    group.dimensions.push_back({borrow(offsets), size, multiple});
  });
  for_each(arrays, [&](PyObject* item) {
    PyObject* values;
    long long item_bytes;
    const char* fill;
    Py_ssize_t fill_bytes;
    checked(PyArg_ParseTuple(item, "OLy#", &values, &item_bytes, &fill, &fill_bytes));
    if (fill_bytes != 8) throw Fault{"a fill must have 8 bytes"};
    group.arrays.push_back({values == Py_None, borrow(values), item_bytes, load<uint64_t>(fill)});
  });
  return group;
}

PyObject* py_pad(PyObject* args) {
  PyObject *list, *array, *draws;
  long long rows, max_bytes;
  int truncate, pad_in_front;
  checked(PyArg_ParseTuple(args, "OOLiOpL", &list, &array, &rows, &truncate, &draws, &pad_in_front, &max_bytes));
  BufferBorrower borrow;
  const View edges = borrow(array);
  const PadOptions options{rows, Truncate(truncate), borrow(draws), bool(pad_in_front), max_bytes};
  std::vector<Group> groups;
  for_each(list, [&](PyObject* item) { groups.push_back(parse_group(item, borrow)); });
  OwnedRef results(checked(PyList_New(0)));
  for (auto& padded : without_gil([&] { return pad(groups, edges, options); })) {
    OwnedRef arrays(checked(PyList_New(0)));
    for (Buffer& buffer : padded.arrays) append(arrays, wrap(buffer));
    append(results, Py_BuildValue("NO", wrap(padded.shapes), arrays.get()));
  }
  return results.release();
}

const LookupTable& table_from_capsule(PyObject* capsule) {
  return *static_cast<LookupTable*>(checked(PyCapsule_GetPointer(capsule, "table")));
}

PyObject* py_make_table(PyObject* args) {
  PyObject *numbers, *offsets, *text;
  checked(PyArg_ParseTuple(args, "OOO", &numbers, &offsets, &text));
  BufferBorrower borrow;
  const Values vocabulary{borrow(numbers), borrow(offsets), borrow(text)};
  return PyCapsule_New(without_gil([&] { return new LookupTable(vocabulary); }), "table",
                       [](PyObject* self) { delete &table_from_capsule(self); });
}

PyObject* py_look_up(PyObject* args) {
  PyObject *capsule, *numbers, *offsets, *text, *flags, *ids;
  checked(PyArg_ParseTuple(args, "OOOOOO", &capsule, &numbers, &offsets, &text, &flags, &ids));
  BufferBorrower borrow;
  const LookupTable& table = table_from_capsule(capsule);
  const Values values{borrow(numbers), borrow(offsets), borrow(text)};
  const View nulls = borrow(flags), out = borrow(ids, PyBUF_ND | PyBUF_WRITABLE);
  without_gil([&] { table.find(values, nulls, out); });
  Py_RETURN_NONE;
}

PyObject* py_standardize(PyObject* args) {
  PyObject *numbers, *flags, *mean_array, *deviation_array, *floats;
  checked(PyArg_ParseTuple(args, "OOOOO", &numbers, &flags, &mean_array, &deviation_array, &floats));
  BufferBorrower borrow;
  const View values = borrow(numbers), nulls = borrow(flags), means = borrow(mean_array),
             deviations = borrow(deviation_array), out = borrow(floats, PyBUF_ND | PyBUF_WRITABLE);
  without_gil([&] { standardize(values, nulls, means, deviations, out); });
  Py_RETURN_NONE;
}

// malloc gives the free end of a heap back to the system, and the page faults of getting it again take several times as
// long as copying strings into it. So one large string of each recent call stays alive: the one at the highest address.
// `bytes` is the size of all large strings of that call, which is about how much of the heap the string holds on to.
void keep_heap(PyObject* string, int64_t bytes) {
  constexpr int64_t kMaxCalls = 16, kMaxBytes = 256 << 20;
  static std::deque<std::pair<PyObject*, int64_t>> kept;
  static int64_t kept_bytes = 0;
  kept.emplace_back(Py_NewRef(string), bytes);
  for (kept_bytes += bytes; kept.size() > kMaxCalls || kept_bytes > kMaxBytes; kept.pop_front()) {
    Py_DECREF(kept.front().first);
    kept_bytes -= kept.front().second;
  }
}

// Only the objects are made while the GIL is held: one for each distinct string, with all its references at once.
PyObject* py_make_strings(PyObject* args) {
  constexpr int64_t kManyCells = 4096, kManyBytes = 64 << 10, kLargeBytes = 2048, kMaxKeptBytes = 1 << 20;
  PyObject *offset_array, *text_array, *address_array, *position_array, *fill;
  checked(PyArg_ParseTuple(args, "OOOOO", &offset_array, &text_array, &address_array, &position_array, &fill));
  BufferBorrower borrow;
  const View offsets = borrow(offset_array), text = borrow(text_array), addresses = borrow(address_array),
             positions = borrow(position_array);
  const bool has_many_cells = (positions.width ? positions : offsets).size >= kManyCells;
  StringCells cells = without_gil_if(has_many_cells, [&] { return StringCells(offsets, text, addresses, positions); });

  std::vector<OwnedRef> objects;
  std::vector<std::pair<char*, std::string_view>> large;  // The objects that are not filled yet, and their strings.
  int64_t large_bytes = 0;
  PyObject* highest = nullptr;
  for (const std::string_view string : cells.distinct) {
    const int64_t size = string.size();
    objects.emplace_back(checked(PyBytes_FromStringAndSize(size < kLargeBytes ? string.data() : nullptr, size)));
    if (size < kLargeBytes) continue;
    large.emplace_back(PyBytes_AsString(objects.back().get()), string);
    large_bytes += size;
    if (size <= kMaxKeptBytes) highest = std::max(highest, objects.back().get(), std::less<>());
  }
  objects.emplace_back(Py_NewRef(fill));
  without_gil_if(has_many_cells || large_bytes >= kManyBytes, [&] {
    for (const auto& [to, from] : large) std::memcpy(to, from.data(), from.size());
    uintptr_t* const cell = cells.indices.as<uintptr_t>();  // Each index is replaced by the address of its object.
    for (size_t i = 0; i < cells.indices.count<uintptr_t>(); ++i) cell[i] = uintptr_t(objects[cell[i]].get());
  });
  PyObject* const result = checked(wrap(cells.indices));
  reinterpret_cast<BufferObject*>(result)->holds_objects = true;
  for (size_t i = 0; i < objects.size(); ++i) add_references(objects[i].get(), cells.uses[i]);
  if (highest) keep_heap(highest, large_bytes);
  return result;
}

PyObject* py_use_portable(PyObject* flag) {
  portable_only = flag == Py_True;
  Py_RETURN_NONE;
}

template <PyObject* (*Function)(PyObject*)>
PyObject* translate_exceptions(PyObject*, PyObject* args) {
  try {
    return Function(args);
  } catch (const Fault& fault) {
    const OwnedRef details(Py_BuildValue("sy#Li", fault.cause.c_str(), fault.key.data(), Py_ssize_t(fault.key.size()),
                                         (long long)fault.row, int(fault.mismatch)));
    if (details) PyErr_SetObject(fault_type, details.get());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (const PythonError&) {
  }
  return nullptr;
}

#define METHOD(name, flags) {#name, translate_exceptions<py_##name>, flags, nullptr}
PyMethodDef methods[] = {
    METHOD(compile, METH_VARARGS),
    METHOD(encode, METH_VARARGS),
    METHOD(decode, METH_VARARGS),
    METHOD(survey, METH_VARARGS),
    METHOD(split, METH_VARARGS),
    METHOD(read_ranges, METH_VARARGS),
    METHOD(longest_string, METH_VARARGS),
    METHOD(spell_decimals, METH_VARARGS),
    METHOD(parse_decimals, METH_VARARGS),
    METHOD(make_strings, METH_VARARGS),
    METHOD(cut_offsets, METH_VARARGS),
    METHOD(pad, METH_VARARGS),
    METHOD(widen_offsets, METH_VARARGS),
    METHOD(copy_records, METH_VARARGS),
    METHOD(take_turns, METH_VARARGS),
    METHOD(group_rows, METH_VARARGS),
    METHOD(number_segments, METH_VARARGS),
    METHOD(zero_nulls, METH_VARARGS),
    METHOD(make_table, METH_VARARGS),
    METHOD(look_up, METH_VARARGS),
    METHOD(standardize, METH_VARARGS),
    METHOD(masked_crc, METH_O),
    METHOD(allocate, METH_O),
    METHOD(classes_of, METH_O),
    METHOD(use_portable, METH_O),
    {},
};

}  // namespace
}  // namespace seqrecords

PyMODINIT_FUNC PyInit__native() {
  using namespace seqrecords;
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, "seqcodecs._native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  static PyType_Slot slots[] = {{Py_tp_dealloc, (void*)free_buffer}, {Py_bf_getbuffer, (void*)export_buffer}, {}};
  static PyType_Spec spec{"seqcodecs._native.Buffer", sizeof(BufferObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  OwnedRef module(PyModule_Create(&definition));
  if (!module || !(buffer_type = PyType_FromSpec(&spec))) return nullptr;
  if (!(fault_type = PyErr_NewException("seqcodecs._native.Fault", nullptr, nullptr))) return nullptr;
  return PyModule_AddObjectRef(module.get(), "Fault", fault_type) ? nullptr : module.release();
}
