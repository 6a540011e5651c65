// Checks the vector kernels and the CRC of this processor against plain loops. Then it runs the fuzz target on the
// files in its arguments, and on seeded mutations of them. It needs neither Python nor libFuzzer, so qemu can run it.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <string>

#include "checksum.h"
#include "kernels.h"

#define REQUIRE(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s does not hold\n", __LINE__, #condition), std::abort()

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed);

namespace seqrecords {
namespace {

std::mt19937_64 random_bits(1);

std::string plain_varints(const std::vector<uint64_t>& values) {
  std::string bytes;
  for (uint64_t value : values) {
    for (; value > 127; value >>= 7) bytes += char(value | 128);
    bytes += char(value);
  }
  return bytes;
}

template <class T>
Buffer buffer_of(const T& items, size_t padding = 0) {
  const size_t size = items.size() * sizeof items[0];
  Buffer buffer(size + padding);
  std::memset(buffer.data(), 0xFF, size + padding + kPadding);  // What follows the data must not change the result.
  if (size) std::memcpy(buffer.data(), items.data(), size);
  return buffer;
}

// Returns what a put function writes for the items from `begin`.
template <class T>
std::string written(uint8_t* (*put)(uint8_t*, const T*, int64_t, int64_t), const std::vector<T>& items, size_t begin) {
  std::vector<uint8_t> out(kPadding + 10 * items.size());
  uint8_t* const end = out.data() + out.size();
  return {put(end, items.data(), begin, items.size()), end};
}

void check_integers(const Kernels& vector, const std::vector<uint64_t>& values) {
  const std::string bytes = plain_varints(values);
  REQUIRE(written(vector.put_varints, {values.begin(), values.end()}, 0) == bytes);
  const std::vector<int32_t> narrowed(values.begin(), values.end());
  const size_t begin = random_bits() % (values.size() + 1);
  REQUIRE(written(vector.put_int32s, narrowed, begin) == plain_varints({narrowed.begin() + begin, narrowed.end()}));

  const Buffer data = buffer_of(bytes, kVarintPadding - kPadding), out(8 * values.size());
  const size_t middle = values.size() / 3;
  int64_t ends[] = {0, int64_t(plain_varints({values.begin(), values.begin() + middle}).size()), int64_t(bytes.size())};
  REQUIRE(vector.count_varints(data.data(), bytes.size(), ends, 3, 5) == values.size());
  REQUIRE(ends[0] == 5 && size_t(ends[1]) == 5 + middle && size_t(ends[2]) == 5 + values.size());
  REQUIRE(vector.get_varints(data.data(), bytes.size(), out.as<uint64_t>()) == int64_t(values.size()));
  REQUIRE(std::equal(values.begin(), values.end(), out.as<uint64_t>()));

  const std::string too_long = bytes + std::string(10, '\x80') + '\x01' + bytes;
  const Buffer room(8 * too_long.size());
  REQUIRE(vector.get_varints(buffer_of(too_long, kPadding).data(), too_long.size(), room.as<uint64_t>()) == -1);

  for (const int width : {1, 2, 4, 8}) {
    const uint64_t bits = vector.narrow(values.data(), values.size(), width, -3, out.data());
    uint64_t expected_bits = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      REQUIRE(!std::memcmp(out.data() + width * i, &values[i], width));
      expected_bits |= values[i] + 3;
    }
    REQUIRE(bits == expected_bits);
  }
}

void check_doubles(const Kernels& vector, const std::vector<double>& doubles) {
  const size_t begin = random_bits() % (doubles.size() + 1), count = doubles.size() - begin;
  std::vector<uint32_t> floats;
  std::vector<uint64_t> residuals;
  for (size_t i = begin; i < doubles.size(); ++i) {
    floats.push_back(to_float32_bits(doubles[i]));
    residuals.push_back(residual(doubles[i]));
  }
  const std::string bytes = plain_varints(residuals);
  const Buffer rounded = buffer_of(floats), out(8 * count);
  REQUIRE(written(vector.put_as_float32, doubles, begin) == std::string(rounded.as<char>(), 4 * count));
  REQUIRE(written(vector.put_residuals, doubles, begin) == bytes);
  const Buffer data = buffer_of(bytes, kVarintPadding - kPadding);
  REQUIRE(vector.get_doubles(data.data(), bytes.size(), rounded.as<float>(), out.as<double>()) == int64_t(count));
  REQUIRE(!count || !std::memcmp(out.data(), &doubles[begin], 8 * count));
}

void check_positions(const Kernels& vector, size_t count) {
  const size_t begin = random_bits() % (count + 1), rarity = 1 + random_bits() % 20;
  std::vector<uint8_t> flags(count);
  std::vector<uint64_t> positions;
  for (size_t i = 0; i < count; ++i) {
    flags[i] = random_bits() % rarity == 0;
    if (flags[i] && i >= begin) positions.push_back(i - begin);
  }
  REQUIRE(written(vector.put_positions, flags, begin) == plain_varints(positions));
}

// Returns a double of one of the kinds whose residuals differ in size. The last kind is any bits, also NaN.
double random_double(int kind) {
  const uint64_t bits = random_bits();
  const double normal = std::normal_distribution<double>()(random_bits);
  const double kinds[] = {float(normal), normal, normal * 1e-38, normal * 2e38, load<double>(&bits)};
  return kinds[kind];
}

void check_kernels() {
  REQUIRE(vector_kernels());
  for (int round = 0; round < 4000; ++round) {
    const size_t count = random_bits() % (round % 2 ? 20 : 400);
    const int usual_bits = 1 + random_bits() % 64, usual_kind = random_bits() % 5;
    std::vector<uint64_t> integers;
    std::vector<double> doubles;
    for (size_t i = 0; i < count; ++i) {
      const bool is_usual = random_bits() % 100;
      integers.push_back(random_bits() >> (is_usual ? 63 - random_bits() % usual_bits : 0));
      doubles.push_back(random_double(is_usual ? usual_kind : 4));
    }
    check_integers(*vector_kernels(), integers);
    check_doubles(*vector_kernels(), doubles);
    check_positions(*vector_kernels(), count);
  }
  // The CRC-32C of these digits is the published check value 0xE3069283.
  REQUIRE(masked_crc(reinterpret_cast<const uint8_t*>("123456789"), 9) == 0x2507C60Du + 0xA282EAD8u);
}

void run_with_mutations(const char* path) {
  constexpr size_t kMaxBytes = 16 << 10;
  std::ifstream file(path, std::ios::binary);
  const std::vector<uint8_t> seed{std::istreambuf_iterator<char>(file), {}};
  REQUIRE(!seed.empty() && seed.size() <= kMaxBytes);
  LLVMFuzzerTestOneInput(seed.data(), seed.size());
  for (int round = 0; round < 200; ++round) {
    std::vector<uint8_t> input = seed;
    input.resize(kMaxBytes);
    LLVMFuzzerTestOneInput(input.data(), LLVMFuzzerCustomMutator(input.data(), seed.size(), kMaxBytes, random_bits()));
  }
}

}  // namespace
}  // namespace seqrecords

// Stands in for libFuzzer's function. It changes one bit.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t) {
  if (size) data[seqrecords::random_bits() % size] ^= 1 << seqrecords::random_bits() % 8;
  return size;
}

int main(int count, char** arguments) {
  seqrecords::check_kernels();
  for (int i = 1; i < count; ++i) seqrecords::run_with_mutations(arguments[i]);
  std::printf("the kernels are right, and %d inputs passed with their mutations\n", count - 1);
}
