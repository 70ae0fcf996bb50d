#include "server/proxy/outline.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/bom.h"
#include "server/json_body.h"

namespace lanner {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kBlockBytes = 256;
// In the order that templates have them.
constexpr auto kFields = std::to_array<std::string_view>(
    {"model", "cache_salt", "system", "instructions", "tools", "messages", "input", "prompt", "input_ids"});
using Fields = std::array<std::string_view, kFields.size()>;

// Splits JSON into brackets, strings with their quotes, and other words. Each is empty past the end.
class Skimmer {
 public:
  explicit Skimmer(std::string_view text) : rest_(text) {}

  std::string_view token() {
    skip(" \t\r\n,:");
    const size_t size = std::min(token_size(), rest_.size());
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  std::string_view value() {
    const std::string_view first = token();
    for (int64_t depth = depth_change(first); depth > 0 && !rest_.empty();) depth += depth_change(token());
    return {first.data(), rest_.data()};
  }

  bool is_after_key() {
    skip(" \t\r\n");
    return rest_.starts_with(':');
  }

  static int depth_change(std::string_view token) {
    if (token == "{" || token == "[") return 1;
    return token == "}" || token == "]" ? -1 : 0;
  }

 private:
  void skip(std::string_view letters) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(letters), rest_.size()));
  }

  size_t token_size() const {
    if (!rest_.starts_with('"')) return std::max<size_t>(rest_.find_first_of("{}[],:\" \t\r\n"), 1);
    for (size_t end = rest_.find('"', 1); end != kNone; end = rest_.find('"', end + 1)) {
      const size_t backslashes = end - 1 - rest_.find_last_not_of('\\', end - 1);
      if (backslashes % 2 == 0) return end + 1;
    }
    return kNone;
  }

  std::string_view rest_;
};

std::optional<Fields> find_fields(std::string_view body) {
  Skimmer skimmer(without_bom(body));
  if (skimmer.token() != "{") return std::nullopt;
  Fields fields;
  for (std::string_view key = skimmer.token(); key != "}"; key = skimmer.token()) {
    if (!key.starts_with('"') || !skimmer.is_after_key()) return std::nullopt;
    const std::string_view value = skimmer.value();
    const auto* const field = std::ranges::find(kFields, key.substr(1, key.size() - 2));
    if (field != kFields.end()) fields[field - kFields.begin()] = value;
  }
  return fields;
}

// Hashes a prompt's values in blocks. It skips how they are wrapped, since clients change that between turns.
class PromptHasher {
 public:
  void add(std::string_view json) {
    Skimmer skimmer(json);
    int64_t depth = 0;
    std::string_view key;
    bool is_message = false;
    for (std::string_view token = skimmer.token(); !token.empty(); token = skimmer.token()) {
      if (const int change = Skimmer::depth_change(token); change != 0) {
        depth += change;
        if (depth == 1 && std::exchange(is_message, false)) end_block();
      } else if (skimmer.is_after_key()) {
        key = token;
        is_message |= key == "\"role\"";
        if (key == "\"type\"" || key == "\"cache_control\"") skimmer.value();
      } else if (key == "\"data\"" || token.starts_with("\"data:")) {
        add_blob(token);
      } else if (token != "null" && !token.starts_with(kBillingHeader)) {
        // With its closing quote, it would not be the beginning of a longer text.
        add_text(token.substr(0, token.size() - (token.ends_with('"') ? 1 : 0)));
      }
    }
  }

  PrefixKeys finish() {
    end_block();
    return std::move(keys_);
  }

 private:
  // It differs in every request, and the server drops it.
  static constexpr std::string_view kBillingHeader = "\"x-anthropic-billing-header";

  void add_text(std::string_view text) {
    while (!text.empty()) {
      const size_t size = std::min(text.size(), kBlockBytes - block_.size());
      block_ += text.substr(0, size);
      text.remove_prefix(size);
      if (block_.size() == kBlockBytes) end_block();
    }
  }

  // An image counts as one block, whatever its size.
  void add_blob(std::string_view bytes) {
    end_block();
    block_ = std::to_string(std::hash<std::string_view>()(bytes));
    block_.resize(kBlockBytes);
    end_block();
  }

  void end_block() {
    if (block_.empty()) return;
    keys_.add(block_);
    keys_.mark();
    block_.clear();
  }

  std::string block_;
  PrefixKeys keys_;
};

}  // namespace

Outline outline_of(const HttpRequest& request, const RequestLimits& limits) {
  if (request.method != "POST") return {};
  const std::optional<Fields> fields = find_fields(request.body);
  const std::string_view model = fields ? fields->front() : "";
  // The parser words what is wrong.
  if (!fields || (!model.empty() && !model.starts_with('"')))
    return {parse_json_body(request, limits).get<std::string>("model")};
  PromptHasher hasher;
  for (const std::string_view field : *fields) hasher.add(field);
  return {model.empty() ? std::nullopt : std::optional(Json::parse(model).as_string()), hasher.finish()};
}

}  // namespace lanner
