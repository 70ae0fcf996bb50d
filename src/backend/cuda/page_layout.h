#pragma once

#include <cstdint>

#include "base/math.h"
#include "program/formats.h"

namespace lanner::cuda {

constexpr int kElementBytes = 2;
// Pages hold a multiple of this many tokens, so an aligned run of them never crosses a page.
constexpr int kPageGranule = 32;

enum class KvPart : uint8_t { kKeys, kValues };

// A place in the cache.
struct PagePlace {
  int32_t page = 0;
  int32_t token = 0;  // within the page
};

LANNER_HOST_DEVICE inline PagePlace locate(const int32_t* pages, int page_tokens, int position) {
  return {pages[position / page_tokens], position % page_tokens};
}

// Token ids lie in an array of their own, as [page][token].
LANNER_HOST_DEVICE inline int64_t token_id_index(PagePlace place, int page_tokens) {
  return int64_t{place.page} * page_tokens + place.token;
}

LANNER_HOST_DEVICE constexpr int element_bits(CacheFormat format) {
  return format == CacheFormat::kFloat ? 16 : format == CacheFormat::kInt4 ? 4 : 8;
}

// Of a quantized key or value: its scale, then its offset, in fp16.
constexpr int kVectorTermBytes = 4;

// One layer's cache, as [page][KV head][keys, values][token][element]. What one head attends to in a
// page is one contiguous run.
//
// In a quantized cache, the terms of a page's keys or values follow their codes. Codes come in packs of 16
// bytes, where field f of 16-bit unit u is channel 8 * f + u. The tensor core then finds keys and values
// alike in the lanes that need them.
struct LayerCache {
  void* data = nullptr;
  int kv_heads = 0;
  int head_size = 0;
  int page_tokens = 0;
  CacheFormat format = CacheFormat::kFloat;

  LANNER_HOST_DEVICE int vector_bytes() const { return round_up(head_size * element_bits(format) / 8, 16); }
  LANNER_HOST_DEVICE int run_bytes() const {
    return page_tokens * (vector_bytes() + (format == CacheFormat::kFloat ? 0 : kVectorTermBytes));
  }
  LANNER_HOST_DEVICE int64_t page_bytes() const { return int64_t{kv_heads} * 2 * run_bytes(); }
  LANNER_HOST_DEVICE int64_t run_of(PagePlace place, int head, KvPart part) const {
    return (int64_t{place.page} * kv_heads + head) * 2 + static_cast<int>(part);
  }
  // In elements from `data`, for 16 bits.
  LANNER_HOST_DEVICE int64_t index(PagePlace place, int head, KvPart part) const {
    return (run_of(place, head, part) * page_tokens + place.token) * head_size;
  }
  // In bytes from `data`.
  LANNER_HOST_DEVICE int64_t codes_at(PagePlace place, int head, KvPart part) const {
    return run_of(place, head, part) * run_bytes() + int64_t{place.token} * vector_bytes();
  }
  LANNER_HOST_DEVICE int64_t terms_at(PagePlace place, int head, KvPart part) const {
    return codes_at({place.page, page_tokens}, head, part) + int64_t{place.token} * kVectorTermBytes;
  }
};

}  // namespace lanner::cuda
