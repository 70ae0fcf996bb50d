#include "text/grammar/response_formats.h"

#include <gmock/gmock.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>

#include "base/error.h"

namespace lanner {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// The stand-in has a token for each byte, then " t256" and so on. The last rows are padding.
constexpr int kTokens = 300;
constexpr int kVocab = 310;
constexpr TokenId kStop = 299;

Json regex(std::string_view pattern) {
  return Json().set("type", "regex_schema").set("regex_schema", pattern);
}

Json schema(std::string_view text, bool strict = true) {
  return Json()
      .set("type", "json_schema")
      .set("json_schema", Json().set("schema", Json::parse(text)).set("strict", strict));
}

// Each level doubles the alternatives to rule out.
Json slow_schema(int levels) {
  Json definitions;
  for (int i = 0; i < levels; ++i) {
    const Json next = i + 1 < levels ? Json().set("$ref", fmt::format("#/$defs/d{}", i + 1)) : Json(false);
    definitions.set(fmt::format("d{}", i), Json().set("anyOf", Json::Array{next, next}));
  }
  return schema(Json().set("$ref", "#/$defs/d0").set("$defs", definitions).dump());
}

// A process that this one has started; 0 if there is none.
pid_t find_child() {
  const std::string parent = fmt::format("PPid:\t{}", getpid());
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::ifstream status(entry.path() / "status");
    for (std::string line; std::getline(status, line);) {
      if (line == parent) return std::stoi(entry.path().filename());
    }
  }
  return 0;
}

std::vector<TokenId> allowed(TokenFilter& filter) {
  std::vector<uint32_t> words(kVocab / 32 + 3, ~0U);
  filter.fill_mask(words);
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < std::ssize(words) * 32; ++token) {
    if ((words[token / 32] >> (token % 32) & 1) != 0) tokens.push_back(token);
  }
  return tokens;
}

bool feed(TokenFilter& filter, std::string_view text) {
  return std::ranges::all_of(text, [&](uint8_t byte) { return filter.accept(byte); });
}

class Formats : public testing::Test {
 protected:
  std::shared_ptr<TokenFilter> filter(const Json& format, int min_tokens = 0) {
    return formats_.make_filter(format, {.stop_tokens = {kStop}, .min_tokens = min_tokens});
  }

  void expect(const Json& format, const std::vector<std::string>& good, const std::vector<std::string>& bad) {
    const auto matches = [&](const std::string& text) {
      const auto fresh = filter(format);
      return feed(*fresh, text) && fresh->accept(kStop);
    };
    for (const std::string& text : good) EXPECT_TRUE(matches(text)) << format.dump() << " " << text;
    for (const std::string& text : bad) EXPECT_FALSE(matches(text)) << format.dump() << " " << text;
  }

  void expect_refusal(const Json& format, const std::string& cause) {
    EXPECT_THAT([&] { filter(format); }, ThrowsMessage<Error>(HasSubstr(cause)));
  }

  Tokenizer tokenizer_ = Tokenizer::stand_in(kTokens);
  ResponseFormats formats_{tokenizer_, kVocab, {.timeout_s = 120}};
};

TEST(Vocabulary, ATokenIsNotRuledOutWithOneThatItContains) {
  const std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / "lanner-nested-tokens";
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "tokenizer.json")
      << R"({"model": {"type": "BPE", "vocab": {"a": 0, "ba": 1, "z": 2}, "merges": []}, "decoder": {"type": "ByteLevel"}})";
  const Tokenizer tokenizer(folder);
  std::filesystem::remove_all(folder);
  ResponseFormats formats(tokenizer, 3, {.timeout_s = 120});
  EXPECT_THAT(allowed(*formats.make_filter(regex("ba"), {.stop_tokens = {2}})), testing::ElementsAre(1));
}

TEST_F(Formats, PatternsMeanWhatTheyDoElsewhere) {
  expect(regex(R"(^a.c$|\Ad+\Z)"), {"abc", "aéc", "dd"}, {"a\nc", "ac", "AdZ", "abcd"});
  expect(regex(R"([\^a]x[\x00-\x1fa-c])"), {"^xa", "ax\x1f"}, {"bxa", "axd"});
  expect(regex(R"((?P<n>a{,2})b{x}[]-]\.)"), {"b{x}].", "aab{x}-."}, {"aaab{x}].", "b{x}]x"});
  expect(regex(R"([^\W\d]\u00e9[α-ω]+?)"), {"_éβγ"}, {"1éβ", "aeβ", "aéa"});
  expect(regex(R"([^^][^\]\\-])"), {"a^", "é,"}, {"^a", "a]", "a\\", "a-"});
  expect(regex("(a|)"), {"", "a"}, {"aa"});
}

TEST_F(Formats, PatternsInStringsGiveValidJson) {
  expect(schema(R"({"type": "string", "pattern": "^é.*$"})"), {R"("éab")"},
         {R"("éa"b")", R"("é\")", "\"é\t\""});
  expect(schema(R"({"pattern": "a\"\\\\\\n"})"), {R"("a\"\\\n")"}, {"\"a\"\\\n\""});
  expect(schema(R"({"type": "string", "maxLength": 2})"), {R"("é字")"}, {"\"\t\"", "\"\x01\"", R"("abc")"});
}

TEST_F(Formats, ALongRepeatInAStringIsNotUnrolled) {
  expect(schema(R"({"pattern": "^[a-z ]{2,12}$"})"), {R"("ab")"}, {R"("a")"});
  const size_t before = formats_.cached_bytes();
  const auto quoted = [](size_t size) { return '"' + std::string(size, 'a') + '"'; };
  expect(schema(R"({"pattern": "^[a-z ]{2,120}$"})"), {quoted(2), quoted(120)}, {quoted(1), quoted(121)});
  EXPECT_LT(formats_.cached_bytes() - before, 2 * before);
}

TEST_F(Formats, DatesAndAddressesExist) {
  expect(schema(R"({"format": "date"})"), {R"("2024-02-29")", R"("2000-02-29")", R"("1999-12-31")"},
         {R"("2023-02-29")", R"("1900-02-29")", R"("2024-04-31")", R"("2024-02-30")", R"("0000-01-01")"});
  expect(schema(R"({"format": "date-time"})"),
         {R"("2024-06-30T23:59:59.5+05:30")", R"("2024-01-01T00:00:00Z")"},
         {R"("2024-06-31T00:00:00Z")", R"("2024-01-01T24:00:00Z")", R"("2024-01-01T00:00:00")"});
  expect(schema(R"({"format": "ipv4"})"), {R"("0.10.199.255")"}, {R"("01.2.3.4")", R"("1.2.3.256")"});
}

TEST_F(Formats, OnlyWellFormedUtf8IsAllowed) {
  expect(regex(".+"), {"\xE0\xA0\x80", "\xED\x9F\xBF", "\xF4\x8F\xBF\xBF"}, {"\x80", "\xE4\xB8"});
  expect(schema(R"({"type": "string"})"), {"\"\xF0\x90\x80\x80\""},
         {"\"\xC0\x80\"", "\"\xE0\x80\x80\"", "\"\xED\xA0\x80\"", "\"\xF4\x90\x80\x80\"", "\"\xFF\""});
}

TEST_F(Formats, KeywordsBesideOthersAreEnforced) {
  expect(schema(R"({"minimum": 3, "maximum": 5})"), {"3", "4.5"}, {"2", "6"});
  expect(schema(R"({"type": "string", "enum": ["a", 1, null]})"), {R"("a")"}, {"1", "null"});
  expect(schema(R"({"const": null})"), {"null"}, {"1"});
  expect(schema(R"({"type": "object", "required": ["a"]})"), {R"({"a":1})", R"({"a":1,"b":2})"}, {"{}"});
  expect(
      schema(
          R"({"$ref": "#/$defs/a~1b", "maximum": 3, "$defs": {"a/b": {"type": "integer", "minimum": 2}}})"),
      {"2", "3"}, {"1", "4", "2.5"});
  expect(schema(R"({"allOf": [{"properties": {"a": {"type": "number"}}, "required": ["a"]},
                              {"properties": {"a": {"type": "integer"}, "b": {"const": 1}}}]})"),
         {R"({"a":1})", R"({"a":1,"b":1})"}, {R"({"a":1.5})", R"({"b":1})", "7"});
  expect(schema(R"({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})"),
         {R"({"a":1})", R"({"b":[]})"}, {"{}", "1"});
  expect(schema(R"({"items": [{"type": "null"}], "additionalItems": {"const": 1}})"), {"[null,1]"}, {"[1]"});
  expect(schema(R"({"type": "integer", "minimum": 1, "exclusiveMinimum": true})"), {"2"}, {"1"});
  expect(schema(R"({"properties": {"a": false, "b": {}}, "additionalProperties": true})"), {R"({"b":1})"},
         {R"({"a":1})"});
}

TEST_F(Formats, SchemasMayRecur) {
  expect(schema(R"({"type": "array", "items": {"$ref": "#", "maxItems": 1}})"), {"[[],[[]]]"},
         {"[[[],[]]]", "[1]"});
}

TEST_F(Formats, WhitespaceIsBounded) {
  const std::string most(20, '\n');
  expect(Json().set("type", "json_object"), {"{" + most + R"("a": [1, {}])" + most + "}"},
         {"{\n" + most + "}", R"({"a":[ )" + most + "1]}", " {}", "{} ", "[]"});
}

TEST_F(Formats, StrictRefusesByNameWhatIsOtherwiseSkipped) {
  for (const auto& [text, name] : std::vector<std::pair<std::string, std::string>>{
           {R"({"properties": {"tags": {"type": "array", "uniqueItems": true}}})", "tags: uniqueItems"},
           {R"({"not": {"type": "null"}})", "not cannot"},
           {R"({"if": {}, "then": {}})", "if cannot"},
           {R"({"contains": {}})", "contains"},
           {R"({"dependentRequired": {}})", "dependentRequired"},
           {R"({"type": "number", "multipleOf": 0.5})", "multipleOf"},
           {R"({"minimum": 1e-8, "maximum": 1e-7})", "narrower"},
           {R"({"exclusiveMinimum": 0, "exclusiveMaximum": 1e-6})", "narrower"},
           {R"({"type": "integer", "minimum": 1e20})", "beyond 9e18"},
           {R"({"const": [12345678901234567890]})", "beyond 64 bits"},
           {R"({"pattern": "a+", "maxLength": 3})", "maxLength"},
           {R"~({"pattern": "(?!a)."})~", "lookaround"},
           {R"({"oneOf": [{"type": "number"}, {"type": "integer"}]})", "oneOf"},
           {R"({"enum": ["a", "bb"], "minLength": 2})", "minLength beside enum"},
           {R"({"allOf": [{"pattern": "a"}, {"pattern": "b"}]})", "a second pattern"},
           {R"({"minProperties": 2})", "minProperties"}}) {
    expect_refusal(schema(text), name);
    EXPECT_FALSE(allowed(*filter(schema(text, false))).empty()) << text;
  }
  expect(schema(R"({"properties": {"not": {"const": {"if": 1}}}, "required": ["not"], "x-note": 1})"),
         {R"({"not":{"if":1}})"}, {"{}"});
}

TEST_F(Formats, BadFormatsAreRefusedWithTheCause) {
  expect_refusal("json", "response_format: it must be an object");
  expect_refusal(Json().set("type", "yaml"), "not 'yaml'");
  expect_refusal(Json().set("type", "json_schema"), "member 'schema'");
  expect_refusal(Json().set("type", "regex_schema"), "regex_schema");
  expect_refusal(Json().set("type", "structural_tag"), "format must be an object");
  expect_refusal(Json::parse(R"({"type": "structural_tag", "format": {"type": "token", "token": 999}})"),
                 "token 999");
  expect_refusal(regex("(a"), "parenthesis");
  expect_refusal(regex("[a"), "ends inside");
  expect_refusal(regex(R"((a)\1)"), R"(\1 is not supported)");
  expect_refusal(regex(std::string(1 << 20, 'a')), "the limit is 1048576");
  expect_refusal(schema(R"({"type": "colour"})"), "colour");
  expect_refusal(schema("false"), "no value");
  expect_refusal(schema(R"({"$ref": "#"})"), "refers to itself");
  expect_refusal(schema(R"({"$ref": "#/$defs/absent"})"), "leads nowhere");
  expect_refusal(schema(R"({"$ref": "other.json"})"), "same schema");
  expect_refusal(regex(std::string(300'000, '(') + std::string(300'000, ')')), "response_format: ");
  expect(regex("ok"), {"ok"}, {"no"});
}

TEST_F(Formats, AStopTokenComesOnlyAtAnEnd) {
  const auto digits = filter(regex("12?"));
  EXPECT_THAT(allowed(*digits), testing::ElementsAre('1'));
  EXPECT_FALSE(digits->accept(kStop));
  ASSERT_TRUE(digits->accept('1'));
  EXPECT_THAT(allowed(*digits), testing::ElementsAre('2', kStop));
  ASSERT_TRUE(digits->accept(kStop));
  EXPECT_FALSE(digits->accept('2'));
  digits->roll_back(1);
  EXPECT_TRUE(digits->accept('2'));
}

TEST_F(Formats, AnEarlyStopComesOnlyWhereNothingElseCan) {
  const auto digits = filter(regex("12?"), 10);
  ASSERT_TRUE(digits->accept('1'));
  EXPECT_THAT(allowed(*digits), testing::ElementsAre('2'));
  EXPECT_FALSE(digits->accept(kStop));
  ASSERT_TRUE(digits->accept('2'));
  EXPECT_THAT(allowed(*digits), testing::ElementsAre(kStop));
  EXPECT_TRUE(digits->accept(kStop));
}

TEST_F(Formats, AcceptAgreesWithTheMaskAndRollingBackRestoresIt) {
  std::mt19937 random(7);
  const Json format =
      schema(R"({"items": {"anyOf": [{"maxLength": 4}, {"type": "object"}]}, "maxItems": 3})");
  for (int walk = 0; walk < 10; ++walk) {
    const auto walker = filter(format);
    std::vector<std::vector<TokenId>> masks;
    for (TokenId last = 0; last != kStop && masks.size() < 60;) {
      const std::vector<TokenId>& mask = masks.emplace_back(allowed(*walker));
      ASSERT_FALSE(mask.empty());
      ASSERT_LT(mask.back(), kTokens);
      for (TokenId token = -1; token <= kVocab; ++token) {
        const bool accepted = walker->accept(token);
        ASSERT_EQ(accepted, std::ranges::binary_search(mask, token)) << token;
        if (accepted) walker->roll_back(1);
      }
      last = mask[random() % mask.size()];
      ASSERT_TRUE(walker->accept(last));
    }
    const size_t kept = random() % masks.size();
    walker->roll_back(static_cast<int>(masks.size() - kept));
    EXPECT_EQ(allowed(*walker), masks[kept]);
  }
}

TEST_F(Formats, AnAmbiguousPatternEndsItsOwnRequest) {
  const auto slow = filter(Json::parse(R"({"type": "structural_tag", "format":
      {"type": "grammar", "grammar": "root ::= x\nx ::= x x x | x x | \"a\""}})"));
  int accepted = 0;
  while (accepted < 100'000 && slow->accept('a')) ++accepted;
  EXPECT_GT(accepted, 10);
  EXPECT_TRUE(allowed(*slow).empty());
}

TEST_F(Formats, TheCacheStaysWithinItsBound) {
  constexpr size_t kBound = 20'000;
  ResponseFormats small(tokenizer_, kVocab, {.timeout_s = 120, .cache_bytes = kBound});
  EXPECT_EQ(small.cached_bytes(), 0);
  const auto first = small.make_filter(regex("a"), {.stop_tokens = {kStop}});
  const size_t one = small.cached_bytes();
  small.make_filter(regex("a"), {.stop_tokens = {kStop}});
  EXPECT_EQ(small.cached_bytes(), one);
  for (int i = 0; i < 50; ++i) {
    small.make_filter(regex(std::to_string(i)), {.stop_tokens = {kStop}});
    EXPECT_THAT(small.cached_bytes(), testing::AllOf(testing::Gt(0), testing::Le(kBound)));
  }
  EXPECT_TRUE(first->accept('a'));
}

TEST_F(Formats, TheCacheCountsTheHeapThatItTakes) {
  const auto uncounted_after = [&](char letter) {
    formats_.make_filter(schema(R"({"enum": ["low", ")" + std::string(300, letter) + R"("]})"),
                         {.stop_tokens = {kStop}});
    return static_cast<int64_t>(mallinfo2().uordblks) - static_cast<int64_t>(formats_.cached_bytes());
  };
  const int64_t at_first = uncounted_after('a');
  for (const char letter : {'b', 'c', 'd'}) uncounted_after(letter);
  EXPECT_LE(uncounted_after('e'), at_first);
}

TEST_F(Formats, ASlowSchemaMeetsItsDeadline) {
  ResponseFormats hasty(tokenizer_, kVocab, {.timeout_s = 0.2});
  const auto make = [&] { hasty.make_filter(slow_schema(60), {.stop_tokens = {kStop}}); };
  EXPECT_THAT(make, ThrowsMessage<Error>(HasSubstr("--grammar-timeout")));
  EXPECT_THAT(make, ThrowsMessage<Error>(HasSubstr("--grammar-timeout")));
  EXPECT_EQ(find_child(), 0);
}

TEST_F(Formats, ASlowSchemaHoldsUpNoOther) {
  auto slow = std::async(std::launch::async, [&] { return filter(slow_schema(60)); });
  const auto goes_on = [&] {
    return slow.wait_for(std::chrono::milliseconds(1)) == std::future_status::timeout;
  };
  pid_t compiler = 0;
  while (compiler == 0 && goes_on()) compiler = find_child();
  ASSERT_NE(compiler, 0);
  EXPECT_TRUE(filter(regex("a"))->accept('a'));
  ASSERT_TRUE(goes_on());
  kill(compiler, SIGKILL);
  EXPECT_THAT([&] { slow.get(); }, ThrowsMessage<Error>(HasSubstr("too large or too deep")));
  EXPECT_TRUE(filter(regex("b"))->accept('b'));
}

}  // namespace
}  // namespace lanner
