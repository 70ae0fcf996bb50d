#include "text/grammar/schema_numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "base/json_schema.h"

namespace lanner::grammar {
namespace {

// xgrammar counts in 64 bits, and gives a bounded number 6 decimals.
constexpr double kLargest = 9e18;
constexpr double kNarrowestRange = 2e-6;

struct Bound {
  std::string_view key;
  bool is_exclusive;
  double outward;  // the sign of the side that it closes
};
constexpr std::array kBounds{Bound{"minimum", false, -1}, Bound{"exclusiveMinimum", true, -1},
                             Bound{"maximum", false, 1}, Bound{"exclusiveMaximum", true, 1}};

// The tightest on one side.
double limit(const Json& schema, double outward) {
  double nearest = std::numeric_limits<double>::infinity();
  for (const Bound& bound : kBounds) {
    if (bound.outward == outward)
      nearest = std::min(nearest, outward * schema.get<double>(bound.key).value_or(outward * nearest));
  }
  return outward * nearest;
}

}  // namespace

void fit_range(Json& schema, const UnenforcedHandler& on_unenforced) {
  if (!has_type(0, schema["type"])) return;
  const bool has_fractions = has_type(0.5, schema["type"]);
  if (has_fractions && schema["type"].is_array()) {
    Json::Array types = schema["type"].as_array();
    std::erase(types, Json("integer"));
    schema.set("type", std::move(types));
  }
  const double low = limit(schema, -1);
  const double high = limit(schema, 1);
  const bool is_whole_point = low == high && low == std::trunc(low);
  const bool is_narrow = has_fractions && low <= high && high - low < kNarrowestRange && !is_whole_point;
  if (is_narrow || low >= kLargest || high <= -kLargest) {
    on_unenforced(is_narrow ? "a range narrower than 0.000002" : "a range that lies beyond 9e18");
    for (const Bound& bound : kBounds) take(schema, bound.key);
  }
  for (const Bound& bound : kBounds) {
    if (!schema.contains(bound.key)) continue;
    const double reach = bound.outward * schema[bound.key].as_double();
    if (reach > kLargest) {
      schema.set(bound.key, bound.outward * kLargest);
    } else if (!has_fractions && reach != std::floor(reach)) {
      const double whole = std::floor(reach) + (bound.is_exclusive ? 1 : 0);
      schema.set(bound.key, bound.outward * whole);
    }
  }
}

bool has_exact_integers(const Json& value) {
  if (value.is_array()) return std::ranges::all_of(value.as_array(), has_exact_integers);
  if (value.is_object()) {
    return std::ranges::all_of(value.as_object(),
                               [](const auto& member) { return has_exact_integers(member.second); });
  }
  if (!value.is_number()) return true;
  // The parser has already rounded one that has no 64 bits to hold it.
  if (!value.is_integer()) return std::abs(value.as_double()) < kLargest;
  return value.as_double() < 0 || std::in_range<int64_t>(value.as_uint());
}

}  // namespace lanner::grammar
