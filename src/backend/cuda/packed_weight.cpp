#include "backend/cuda/packed_weight.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

#include "backend/cuda/regions.h"

namespace lanner::cuda {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;

uint64_t swap_bits(uint64_t word, uint64_t mask, int distance) {
  const uint64_t difference = (word ^ word >> distance) & mask;
  return word ^ difference ^ difference << distance;
}

template <typename Change>
void copy_words(std::span<const uint8_t> from, std::byte* to, Change change) {
  for (size_t i = 0; i < from.size(); i += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &from[i], sizeof(word));
    word = change(word);
    std::memcpy(to + i, &word, sizeof(word));
  }
}

// In a chunk, word w has pairs w, w + 4, w + 8 and w + 12 of the 16: what one lane gives the tensor core for
// columns in their own order. A pair's first code is in the word's low 16 bits and its second in the high, so
// that one mask takes both.
void copy_nibbles(std::span<const uint8_t> from, std::byte* to) {
  for (size_t i = 0; i < from.size(); i += 2 * sizeof(uint64_t)) {
    std::array<uint64_t, 2> halves{};
    std::memcpy(halves.data(), &from[i], sizeof(halves));
    const uint64_t difference = (halves[0] >> 16 ^ halves[1]) & 0x0000FFFF0000FFFF;
    halves = {halves[0] ^ difference << 16, halves[1] ^ difference};
    for (uint64_t& half : halves) {
      const uint64_t pairs = swap_bits(half, 0xFF00FF00, 24);
      half = swap_bits(swap_bits(pairs, 0x00F000F000F000F0, 4), 0x0000FF000000FF00, 8);
    }
    std::memcpy(to + i, halves.data(), sizeof(halves));
  }
}

// Returns whether all the codes are finite.
bool copy_codes(std::span<const uint8_t> from, Coding coding, std::byte* to) {
  uint64_t carries = 0;
  if (coding == Coding::kInt4 || coding == Coding::kFp4) {
    copy_nibbles(from, to);
  } else if (coding == Coding::kInt8) {
    copy_words(from, to, [](uint64_t word) { return word ^ 0x80 * kEachByte; });  // signed, for cuBLASLt
  } else {
    const uint64_t non_finite_codes = (coding == Coding::kFp8 ? 1 : 4) * kEachByte;
    copy_words(from, to, [&](uint64_t word) {
      carries |= (word & 0x7F * kEachByte) + non_finite_codes;
      return word;
    });
  }
  return (carries & 0x80 * kEachByte) == 0;
}

// Between groups it is a power of two, so that it adds no rounding.
float row_scale(std::span<const float> scales) {
  if (scales.size() == 1) return scales[0];
  float largest = 0;
  for (const float scale : scales) largest = std::max(largest, std::abs(scale));
  int exponent = 0;
  std::frexp(largest, &exponent);
  return std::ldexp(1.0F, exponent);
}

// What codes.cuh leaves for the terms to undo: a factor on all codes but bytes.
float exponent_gap(Coding coding, DType dtype) {
  if (coding == Coding::kInt4) return dtype == DType::kFloat16 ? 0x1p9F : 0x1p6F;
  if (coding == Coding::kFp8) return dtype == DType::kFloat16 ? 0x1p8F : 0x1p120F;
  if (coding == Coding::kFp4) return dtype == DType::kFloat16 ? 0x1p14F : 0x1p126F;
  return coding == Coding::kFp8E5M2 && dtype == DType::kBFloat16 ? 0x1p112F : 1;
}
// It is added to 4-bit codes, and subtracted from bytes, which have a bias of their own.
float zero_term(Coding coding, DType dtype, int zero) {
  if (coding == Coding::kInt4) return static_cast<float>(-zero) / exponent_gap(coding, dtype);
  return static_cast<float>(zero + (dtype == DType::kFloat16 ? 1024 : -128));
}

}  // namespace

PackedLayout lay_out_packed(const WeightFormat& format, int rows, int columns, bool block_scales) {
  PackedLayout layout{.rows = round_up(rows, kSetRows),
                      .groups = columns / format.group_size,
                      .row_bytes = static_cast<int64_t>(format.row_bytes(columns))};
  const int64_t column_bytes = int64_t{sizeof(float)} * layout.rows;
  static_assert(sizeof(GroupTerms) == sizeof(float));
  RegionCounter regions;
  regions.add(layout.rows * layout.row_bytes);
  layout.terms = regions.add(column_bytes * layout.groups);
  layout.row_scales = regions.add(column_bytes);
  if (block_scales) layout.block_scales = regions.add(column_bytes * layout.groups);
  layout.bytes = regions.bytes();
  return layout;
}

PackedWeight packed_weight_at(const std::byte* codes, const WeightFormat& format,
                              const PackedLayout& layout) {
  return {.coding = format.coding,
          .groups = layout.groups,
          .group_shift = layout.groups == 1 ? 31 : std::countr_zero(static_cast<unsigned>(format.group_size)),
          .terms = reinterpret_cast<const GroupTerms*>(codes + layout.terms),
          .row_scales = reinterpret_cast<const float*>(codes + layout.row_scales),
          .block_scales = layout.block_scales == 0
                              ? nullptr
                              : reinterpret_cast<const float*>(codes + layout.block_scales)};
}

void pack_rows(const QuantizedRows& rows, const WeightFormat& format, DType dtype, const PackedLayout& layout,
               std::byte* out) {
  std::fill(out + rows.codes.size(), out + layout.bytes, std::byte{0});
  auto* terms = reinterpret_cast<GroupTerms*>(out + layout.terms);
  auto* row_scales = reinterpret_cast<float*>(out + layout.row_scales);
  auto* block_scales = reinterpret_cast<float*>(out + layout.block_scales);
  const auto narrow = dtype == DType::kFloat16 ? float_to_fp16 : float_to_bf16;
  const float gap = exponent_gap(format.coding, dtype);
  for (int row = 0; row < std::ssize(rows.codes) / layout.row_bytes; ++row) {
    const size_t first = static_cast<size_t>(row) * layout.groups;
    const auto scales = std::span(rows.scales).subspan(first, layout.groups);
    const bool finite = copy_codes(std::span(rows.codes).subspan(row * layout.row_bytes, layout.row_bytes),
                                   format.coding, out + row * layout.row_bytes);
    row_scales[row] = finite ? row_scale(scales) : NAN;
    for (int group = 0; group < layout.groups; ++group) {
      const int zero = format.has_zeros ? rows.zeros[first + group] : format.middle_code();
      const float scale = layout.groups == 1 ? 1 : scales[group] / row_scales[row];
      terms[group_terms_index(row, group, layout.groups)] = {narrow(scale * gap),
                                                             narrow(zero_term(format.coding, dtype, zero))};
      if (layout.block_scales != 0) block_scales[group * layout.rows + row] = scales[group];
    }
  }
}

}  // namespace lanner::cuda
