// Converts between decimal digits and two's complement integers of up to 256 bits.
#include "decimal.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace seqrecords {
namespace {

// A 256-bit integer as 32-bit words, least significant first.
using Limbs = std::array<uint32_t, 8>;

void negate(Limbs& limbs) {
  uint64_t carry = 1;
  for (uint32_t& limb : limbs) {
    limb = uint32_t(carry += uint32_t(~limb));
    carry >>= 32;
  }
}

// The number digits * 10^exponent, with a sign. `digits` has no leading zeros, so it is empty for zero.
struct Number {
  bool negative = false;
  std::string digits;
  int64_t exponent = 0;
};

bool parse_number(std::string_view text, Number& number) {
  number.negative = !text.empty() && text[0] == '-';
  text.remove_prefix(number.negative);
  bool seen_point = false, seen_digit = false;
  for (const char c : text) {
    if (c == '.' && !seen_point) {
      seen_point = true;
    } else if (c >= '0' && c <= '9') {
      seen_digit = true;
      number.exponent -= seen_point;
      if (c != '0' || !number.digits.empty()) number.digits += c;
    } else {
      return false;
    }
  }
  return seen_digit;
}

double to_nearest_double(const Number& number) {
  static constexpr double kPowers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                       1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
  double value = 0;
  if (number.digits.size() <= 15 && number.exponent <= 0 && number.exponent >= -22) {
    // Both operands are exact doubles, so the division gives the correctly rounded result.
    for (const char digit : number.digits) value = value * 10 + (digit - '0');
    value /= kPowers[-number.exponent];
  } else {
    // The text has no decimal point, because strtod expects a different character for it in some locales.
    value = std::strtod(("0" + number.digits + "e" + std::to_string(number.exponent)).c_str(), nullptr);
  }
  return number.negative ? -value : value;
}

Number from_unscaled(const uint8_t* bytes, int width, int scale) {
  Number number{bytes[width - 1] > 127, {}, -scale};
  Limbs limbs;
  limbs.fill(number.negative ? ~0u : 0);
  std::memcpy(limbs.data(), bytes, width);
  if (number.negative) negate(limbs);
  // Each division by 10^9 gives the next nine digits, least significant first.
  for (int used = limbs.size(); used;) {
    if (!limbs[used - 1]) {
      --used;
      continue;
    }
    uint64_t remainder = 0;
    for (int i = used - 1; i >= 0; --i) {
      remainder = remainder << 32 | limbs[i];
      limbs[i] = uint32_t(remainder / 1000000000);
      remainder %= 1000000000;
    }
    const bool is_last_group = used == 1 && !limbs[0];
    for (int i = 0; i < 9 && (remainder || !is_last_group); ++i, remainder /= 10) {
      number.digits += char('0' + remainder % 10);
    }
  }
  std::reverse(number.digits.begin(), number.digits.end());
  return number;
}

void format_number(const Number& number, Buffer& out) {
  const int64_t fraction_digits = std::max<int64_t>(0, -number.exponent), size = number.digits.size();
  const int64_t trailing_zeros = size ? std::max<int64_t>(0, number.exponent) : 0;
  if (number.negative) out.push('-');
  for (int64_t position = std::max(size + trailing_zeros, fraction_digits + 1) - 1; position >= 0; --position) {
    out.push(position >= trailing_zeros && position - trailing_zeros < size
                 ? number.digits[size - 1 - (position - trailing_zeros)]
                 : '0');
    if (fraction_digits && position == fraction_digits) out.push('.');
  }
}

Number round_to_scale(double value, int scale) {
  if (!std::isfinite(value)) throw Fault{"a value that is not finite cannot be a decimal"};
  if (scale < 0) value /= std::pow(10.0, -scale);
  std::string text(std::max(scale, 0) + 320, '\0');
  text.resize(std::snprintf(text.data(), text.size(), "%.*f", std::max(scale, 0), value));
  std::replace(text.begin(), text.end(), ',', '.');  // Some locales print a decimal comma.
  Number number;
  parse_number(text, number);
  number.exponent = -scale;
  return number;
}

void to_unscaled(Number number, int width, int precision, int scale, uint8_t* out) {
  std::string& digits = number.digits;
  int64_t shift = digits.empty() ? 0 : number.exponent + scale;
  for (; shift < 0 && digits.back() == '0'; ++shift) digits.pop_back();
  if (shift < 0 || int64_t(digits.size()) + shift > precision) {
    throw Fault{"a value does not fit decimal(" + std::to_string(precision) + ", " + std::to_string(scale) + ")"};
  }
  digits.append(shift, '0');
  Limbs limbs{};
  for (const char digit : digits) {
    uint64_t carry = digit - '0';
    for (int i = 0; i < width / 4; ++i) {
      limbs[i] = uint32_t(carry += uint64_t{limbs[i]} * 10);
      carry >>= 32;
    }
  }
  if (number.negative) negate(limbs);
  std::memcpy(out, limbs.data(), width);
}

}  // namespace

bool nearest_double(std::string_view digits, double& value) {
  Number number;
  if (!parse_number(digits, number)) return false;
  value = to_nearest_double(number);
  return true;
}

Column<Buffer> format_decimals(const uint8_t* unscaled, int64_t count, int width, int scale, const uint8_t* nulls) {
  Column<Buffer> column{Buffer(0), Buffer::zeros(8), Buffer(0), {}};
  for (int64_t i = 0; i < count; ++i) {
    const Number number =
        nulls && nulls[i] ? Number{false, {}, -scale} : from_unscaled(unscaled + i * width, width, scale);
    format_number(number, column.text);
    column.offsets.push<int64_t>(column.text.size());
    column.values.push(to_nearest_double(number));
  }
  return column;
}

Buffer parse_decimals(const Column<const void*>& column, int64_t count, int width, int precision, int scale) {
  const auto* offsets = static_cast<const int64_t*>(column.offsets);
  Buffer out(count * width);
  for (int64_t i = 0; i < count; ++i) {
    Number number;
    if (!parse_number({static_cast<const char*>(column.text) + offsets[i], size_t(offsets[i + 1] - offsets[i])},
                      number)) {
      number = round_to_scale(static_cast<const double*>(column.values)[i], scale);
    }
    to_unscaled(std::move(number), width, precision, scale, out.data() + i * width);
  }
  return out;
}

}  // namespace seqrecords
