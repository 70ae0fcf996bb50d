// The input is a JSON schema, or else a pattern.
#include "text/grammar/schema.h"

#include "fuzz/harness.h"

namespace lanner::fuzz {

void run(std::string_view input) {
  Json schema;
  if (!accepts([&] { schema = Json::parse(input); })) {
    // A pattern reaches the compiler as JSON text, which makes it valid UTF-8.
    schema.set("pattern", Json::parse(Json(input).dump()));
  }
  const bool is_enforced = accepts([&] { grammar::simplify_schema(schema, {.strict = true}); });
  const bool is_taken =
      accepts([&] { grammar::simplify_schema(schema, {.top_strings = grammar::Spelling::kPlain}); });
  expect(is_taken || !is_enforced, "what is enforced under strict is taken without it");
}

}  // namespace lanner::fuzz
