#include "text/grammar/schema.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/json_schema.h"
#include "text/grammar/schema_merge.h"
#include "text/grammar/schema_numbers.h"

namespace lanner::grammar {
namespace {

constexpr int kMaxDepth = 256;

// Each keyword that is enforced, with the type that it concerns. Any other is an annotation.
const std::map<std::string_view, std::string_view> kKeywords{{"type", ""},
                                                             {"enum", ""},
                                                             {"anyOf", ""},
                                                             {"oneOf", ""},
                                                             {"allOf", ""},
                                                             {"$ref", ""},
                                                             {"properties", "object"},
                                                             {"required", "object"},
                                                             {"additionalProperties", "object"},
                                                             {"unevaluatedProperties", "object"},
                                                             {"patternProperties", "object"},
                                                             {"propertyNames", "object"},
                                                             {"minProperties", "object"},
                                                             {"maxProperties", "object"},
                                                             {"items", "array"},
                                                             {"prefixItems", "array"},
                                                             {"unevaluatedItems", "array"},
                                                             {"minItems", "array"},
                                                             {"maxItems", "array"},
                                                             {"pattern", "string"},
                                                             {"format", "string"},
                                                             {"minLength", "string"},
                                                             {"maxLength", "string"},
                                                             {"minimum", "number"},
                                                             {"maximum", "number"},
                                                             {"exclusiveMinimum", "number"},
                                                             {"exclusiveMaximum", "number"},
                                                             {"multipleOf", "number"}};

const std::set<std::string_view> kUnenforced{
    "not",         "if",       "dependencies", "dependentRequired", "dependentSchemas",
    "uniqueItems", "contains", "$dynamicRef",  "$recursiveRef"};

// For the formats whose own rules in xgrammar allow February 31, or the address 01.2.3.4.
Json pattern_of_format(const Json& format) {
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
  const std::string hours_and_minutes = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = hours_and_minutes + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + hours_and_minutes + ")";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == Json("date")) return date;
  if (format == Json("time")) return time;
  if (format == Json("date-time")) return date + "T" + time;
  if (format == Json("ipv4")) return byte + R"((\.)" + byte + "){3}";
  return {};
}

bool is_false(const Json& schema) { return schema.is_bool() && !schema.as_bool(); }

// Older drafts' spellings, and `const`, in the terms of the rest.
void modernize(Json& schema) {
  if (schema["items"].is_array()) {
    schema.set("prefixItems", take(schema, "items"));
    if (schema.contains("additionalItems")) schema.set("items", take(schema, "additionalItems"));
  }
  for (const auto& [exclusive, bound] :
       {std::pair{"exclusiveMinimum", "minimum"}, std::pair{"exclusiveMaximum", "maximum"}}) {
    if (schema[exclusive].is_bool() && take(schema, exclusive).as_bool() && schema.contains(bound))
      schema.set(exclusive, take(schema, bound));
  }
  if (schema.contains("const")) schema.set("enum", Json::Array(1, take(schema, "const")));
}

class Simplifier {
 public:
  Simplifier(const Json& root, const SchemaOptions& options) : root_(root), options_(options) {}

  Json run() {
    Json schema = expand(root_, {});
    if (is_false(schema)) fail(ErrorKind::kInvalidArgument, "no value satisfies the schema");
    if (!definitions_.empty()) schema.set("$defs", std::move(definitions_));
    return schema;
  }

 private:
  struct Place {
    int depth = 0;    // in schemas
    int nesting = 0;  // in objects and arrays

    Place branch() const { return {depth + 1, nesting}; }
    Place inside() const { return {depth + 1, nesting + 1}; }
  };

  void unenforced(std::string_view what) const {
    if (options_.strict)
      fail(ErrorKind::kInvalidArgument, "{} cannot be enforced; remove it, or unset strict", what);
  }

  Json merge(Json first, const Json& second) const {
    return merge_schemas(std::move(first), second, [this](std::string_view what) { unenforced(what); });
  }

  Spelling spelling(Place place) const {
    return place.nesting <= 1 ? options_.top_strings : Spelling::kInJsonString;
  }

  Json without_annotations(Json schema) const {
    if (schema.is_bool()) return schema;
    if (!schema.is_object())
      fail(ErrorKind::kInvalidArgument, "a schema must be an object or a boolean, not {}",
           schema.type_name());
    modernize(schema);
    std::erase_if(schema.as_object(), [&](const auto& member) {
      const auto& [key, value] = member;
      if (kUnenforced.contains(key) && !(key == "uniqueItems" && is_false(value))) unenforced(key);
      return !kKeywords.contains(key) || value.is_null();
    });
    return schema;
  }

  // Folds $ref and allOf into the schema's own keywords.
  Json flatten(const Json& given, int depth) const {
    if (depth > kMaxDepth) {
      fail(ErrorKind::kInvalidArgument, "the schema refers to itself endlessly, or nests over {} levels deep",
           kMaxDepth);
    }
    Json schema = without_annotations(given);
    if (schema.is_bool()) return schema;
    const Json reference = take(schema, "$ref");
    const Json parts = take(schema, "allOf");
    if (!reference.is_null())
      schema = merge(schema, flatten(resolve_reference(root_, reference.as_string()), depth + 1));
    if (!parts.is_null()) {
      for (const Json& part : parts.as_array()) schema = merge(schema, flatten(part, depth + 1));
    }
    return schema;
  }

  // What may recur is expanded once, as a definition.
  Json simplify(const Json& given, Place place) {
    const Json schema = without_annotations(given);
    if (std::ranges::none_of(std::array{"$ref", "allOf", "anyOf", "oneOf"},
                             [&](const char* key) { return schema.contains(key); })) {
      return expand(schema, place);
    }
    const auto [entry, is_new] = references_.try_emplace({schema.dump(), spelling(place)});
    if (is_new) {
      const std::string name = fmt::format("d{}", references_.size());
      entry->second.set("$ref", "#/$defs/" + name);
      Json definition = expand(schema, place);
      if (is_false(definition)) return entry->second = false;
      definitions_.emplace_back(name, std::move(definition));
    }
    return entry->second;
  }

  Json expand(const Json& given, Place place) {
    Json schema = flatten(given, place.depth);
    if (schema.is_bool()) return schema.as_bool() ? Json(Json::Object{}) : schema;
    if (schema.contains("anyOf")) return expand_choice(std::move(schema), "anyOf", place);
    if (schema.contains("oneOf")) return expand_choice(std::move(schema), "oneOf", place);
    if (schema.contains("enum")) return expand_enum(std::move(schema));

    if (schema.as_object().empty()) return schema;
    if (!schema.contains("type")) schema.set("type", kKeywords.at(schema.as_object().front().first));
    if (has_type(Json::Object{}, schema["type"])) expand_object(schema, place);
    if (has_type(Json::Array{}, schema["type"])) expand_array(schema, place);
    fit_range(schema, [this](std::string_view what) { unenforced(what); });
    Json wanted = take(schema, "pattern");
    if (wanted.is_null()) wanted = pattern_of_format(schema["format"]);
    if (!wanted.is_null()) {
      const Json pattern = rewrite(wanted.as_string(), place);
      if (!pattern.is_null()) take(schema.set("pattern", pattern), "format");
    }
    return schema;
  }

  Json expand_choice(Json schema, std::string_view key, Place place) {
    const Json choices = take(schema, key);
    Json::Array branches;
    for (const Json& choice : choices.as_array()) {
      Json branch = expand(merge(schema, flatten(choice, place.depth + 1)), place.branch());
      if (!is_false(branch)) branches.push_back(std::move(branch));
    }
    return branches.empty() ? Json(false) : Json().set(key, std::move(branches));
  }

  Json expand_enum(Json schema) const {
    Json::Array values = take(schema, "enum").as_array();
    const Json type = take(schema, "type");
    std::erase_if(values, [&](const Json& value) { return !has_type(value, type); });
    for (const auto& [key, bound] : schema.as_object()) {
      const Json concerned = kKeywords.at(key);
      if (key != "format" &&
          std::ranges::any_of(values, [&](const Json& v) { return has_type(v, concerned); }))
        unenforced(fmt::format("{} beside enum or const", key));
    }
    if (!std::ranges::all_of(values, has_exact_integers)) unenforced("a constant beyond 64 bits");
    if (values.empty()) return false;
    return values.size() == 1 ? Json().set("const", values[0]) : Json().set("enum", values);
  }

  // Null if it is skipped.
  Json rewrite(const std::string& pattern, Place place) const {
    try {
      return rewrite_pattern(pattern, spelling(place));
    } catch (const Error& error) {
      unenforced(fmt::format("pattern '{:.80}' ({})", pattern, error.what()));
      return {};
    }
  }

  void expand_object(Json& schema, Place place) {
    const bool lists_names = schema.contains("properties") || schema.contains("patternProperties");
    Json others = take(schema, "additionalProperties");
    if (Json unevaluated = take(schema, "unevaluatedProperties"); others.is_null()) others = unevaluated;

    const Json::Array required = schema.contains("required") ? schema["required"].as_array() : Json::Array{};
    Json properties = schema.contains("properties") ? take(schema, "properties") : Json(Json::Object{});
    for (const Json& name : required) {
      if (!properties.contains(name.as_string()))
        properties.set(name.as_string(), others.is_null() ? true : others);
    }
    for (auto& member : properties.as_object()) {
      member.second = with_context(fmt::format("{:.80}", member.first), [&] {
        Json simple = simplify(member.second, place.inside());
        if (is_false(simple) && std::ranges::count(required, Json(member.first)) > 0)
          fail(ErrorKind::kInvalidArgument, "it is required, but no value is allowed");
        return simple;
      });
    }
    // A name that is forbidden must not come back as an additional one.
    if (std::erase_if(properties.as_object(), [](const auto& member) { return is_false(member.second); }) > 0)
      others = false;

    const size_t listed = properties.as_object().size();
    const size_t patterns = expand_pattern_properties(schema, place);
    if (patterns > 1 || (patterns == 1 && listed > 0))
      unenforced("patternProperties that may overlap other names");
    if (schema.contains("propertyNames")) {
      if (patterns + listed > 0) unenforced("propertyNames beside properties or patternProperties");
      const Json names =
          expand(merge(Json().set("type", "string"), flatten(take(schema, "propertyNames"), place.depth)),
                 place.inside());
      // xgrammar takes propertyNames as leave to add properties.
      if (is_false(names)) others = false;
      if (!is_false(others)) schema.set("propertyNames", names);
    }
    // A model that is free to invent names invents them, so it gets only those listed.
    if (others.is_null()) others = !lists_names;
    if (patterns > 0) others = false;
    if ((patterns > 0 || !is_false(others)) &&
        schema.get<uint64_t>("minProperties").value_or(0) > std::max<size_t>(required.size(), 1)) {
      unenforced("minProperties with unlisted names, which could repeat,");
    }
    schema.set("properties", std::move(properties));
    schema.set("additionalProperties", others.is_bool() ? others : simplify(others, place.inside()));
  }

  // Gives their number.
  size_t expand_pattern_properties(Json& schema, Place place) {
    if (!schema.contains("patternProperties")) return 0;
    Json::Object kept;
    for (const auto& [pattern, value] : schema["patternProperties"].as_object()) {
      const Json names = rewrite(pattern, place.inside());
      Json simple = simplify(value, place.inside());
      if (!names.is_null() && !is_false(simple)) kept.emplace_back(names.as_string(), std::move(simple));
    }
    return schema.set("patternProperties", std::move(kept))["patternProperties"].as_object().size();
  }

  void expand_array(Json& schema, Place place) {
    Json items = take(schema, "items");
    if (Json unevaluated = take(schema, "unevaluatedItems"); items.is_null()) items = unevaluated;
    Json::Array prefix =
        schema.contains("prefixItems") ? take(schema, "prefixItems").as_array() : Json::Array{};
    prefix.resize(
        std::min<uint64_t>(prefix.size(), schema.get<uint64_t>("maxItems").value_or(prefix.size())));
    for (Json& item : prefix) item = simplify(item, place.inside());
    if (items.is_null())
      items = prefix.empty() || schema.get<uint64_t>("minItems").value_or(0) > prefix.size();
    schema.set("items", simplify(items, place.inside()));
    if (!prefix.empty()) schema.set("prefixItems", std::move(prefix));
  }

  const Json& root_;
  SchemaOptions options_;
  std::map<std::pair<std::string, Spelling>, Json> references_;
  Json::Object definitions_;
};

}  // namespace

Json simplify_schema(const Json& schema, const SchemaOptions& options) {
  return Simplifier(schema, options).run();
}

}  // namespace lanner::grammar
