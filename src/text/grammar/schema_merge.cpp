#include "text/grammar/schema_merge.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/json_schema.h"

namespace lanner::grammar {
namespace {

bool holds(const Json::Array& list, const Json& value) {
  return std::ranges::find(list, value) != list.end();
}

Json::Array in_both(Json::Array first, const Json::Array& second) {
  std::erase_if(first, [&](const Json& item) { return !holds(second, item); });
  return first;
}

Json::Array common_types(const Json& first, const Json& second) {
  const auto with_integer = [](const Json& type) {
    Json::Array types(one_or_many(type).begin(), one_or_many(type).end());
    if (holds(types, "number") && !holds(types, "integer")) types.emplace_back("integer");
    return types;
  };
  Json::Array types = in_both(with_integer(first), with_integer(second));
  if (holds(types, "number")) std::erase(types, Json("integer"));
  return types;
}

Json both(const Json& first, const Json& second) {
  return first == second ? first : Json().set("allOf", Json::Array{first, second});
}

// One side's `additionalProperties` governs the names that only the other lists.
Json merge_properties(const Json& first, const Json& second) {
  Json merged = Json::Object{};
  for (const auto& [own, other] : {std::pair{&first, &second}, std::pair{&second, &first}}) {
    if (!own->contains("properties")) continue;
    for (const auto& [name, schema] : (*own)["properties"].as_object()) {
      if (merged.contains(name)) continue;
      const Json& theirs = (*other)["properties"].contains(name) ? (*other)["properties"][name]
                                                                 : (*other)["additionalProperties"];
      merged.set(name, theirs.is_null() ? schema : both(schema, theirs));
    }
  }
  return merged;
}

// Null if the two values cannot be made one.
Json merge_values(const std::string& key, const Json& first, const Json& second) {
  if (first == second) return first;
  if (key == "type") return common_types(first, second);
  if (key == "enum") return in_both(first.as_array(), second.as_array());
  if (key == "items" || key == "additionalProperties" || key == "propertyNames") return both(first, second);
  if (key.starts_with("min") || key == "exclusiveMinimum")
    return first.as_double() > second.as_double() ? first : second;
  if (key.starts_with("max") || key == "exclusiveMaximum")
    return first.as_double() < second.as_double() ? first : second;
  if (key != "required") return {};
  Json::Array names = first.as_array();
  for (const Json& name : second.as_array()) {
    if (!holds(names, name)) names.push_back(name);
  }
  return names;
}

}  // namespace

Json take(Json& object, std::string_view key) {
  Json value = object[key];
  std::erase_if(object.as_object(), [&](const auto& member) { return member.first == key; });
  return value;
}

Json merge_schemas(Json first, const Json& second, const UnenforcedHandler& on_unenforced) {
  if (first.is_bool()) return first.as_bool() ? second : first;
  if (second.is_bool()) return second.as_bool() ? first : second;
  if (first.as_object().empty()) return second;
  if ((first.contains("items") && second.contains("prefixItems")) ||
      (second.contains("items") && first.contains("prefixItems"))) {
    on_unenforced("items and prefixItems from different schemas");
  }
  if (first.contains("properties") || second.contains("properties"))
    first.set("properties", merge_properties(first, second));
  for (const auto& [key, value] : second.as_object()) {
    if (key == "properties") continue;
    Json merged = first.contains(key) ? merge_values(key, first[key], value) : value;
    if (merged.is_null()) {
      on_unenforced(fmt::format("a second {} for one value", key));
    } else if ((key == "type" || key == "enum") && merged == Json(Json::Array{})) {
      return false;
    } else {
      first.set(key, std::move(merged));
    }
  }
  return first;
}

}  // namespace lanner::grammar
