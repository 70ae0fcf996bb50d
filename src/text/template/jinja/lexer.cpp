#include "text/template/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/bom.h"
#include "text/template/jinja/heap.h"
#include "text/template/jinja/unicode.h"

namespace lanner::jinja {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

bool is_one_of(char c, std::string_view set) { return set.find(c) != kAbsent; }
bool is_decimal(char c) { return c >= '0' && c <= '9'; }

// Jinja reads every line end as LF, and ignores the last one.
std::string normalize(std::string_view source) {
  source = without_bom(source);
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// The length of "{% name %}" at the start of `text`, without its closing delimiter; 0 if it is not there.
size_t bare_tag_length(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return 0;
  std::string_view rest = strip_left(text.substr(text.size() > 2 && is_one_of(text[2], "+-") ? 3 : 2));
  if (!rest.starts_with(name)) return 0;
  rest = strip_left(rest.substr(name.size()));
  const bool closes = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
  return closes ? text.size() - rest.size() : 0;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(normalize(source)), rest_(source_) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t at = rest_.find('{');
      while (at != kAbsent && !is_one_of(peek(at + 1), "{%#")) at = rest_.find('{', at + 1);
      read_text(std::min(at, rest_.size()));
      if (at != kAbsent) read_tag();
    }
    add(TokenKind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  void skip_space() { take(rest_.size() - strip_left(rest_).size()); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Reads the text before a tag, less the white space that the tag removes.
  void read_text(size_t size) {
    const bool starts_line = rest_.data() == source_.data() || *(rest_.data() - 1) == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strip_right(text);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip_left(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) add(TokenKind::kText, text);
  }

  // Takes the closing delimiter if it comes next, and the white space that it removes.
  bool take_close(std::string_view close, bool trim_newline) {
    const char sign = peek(0) == '-' || (peek(0) == '+' && close != "}}") ? peek(0) : '\0';
    if (!rest_.substr(sign != '\0' ? 1 : 0).starts_with(close)) return false;
    take(close.size() + (sign != '\0' ? 1 : 0));
    if (sign == '-') skip_space();
    if (sign == '\0' && trim_newline && peek(0) == '\n') take(1);
    return true;
  }

  void read_tag() {
    if (const size_t size = bare_tag_length(rest_, "raw")) return read_raw(size);
    const char kind = peek(1);
    take(is_one_of(peek(2), "+-") ? 3 : 2);
    if (kind == '#') return skip_comment();
    add(kind == '{' ? TokenKind::kPrintStart : TokenKind::kTagStart, kind == '{' ? "{{" : "{%");
    const std::string_view close = kind == '{' ? "}}" : "%}";
    const int first_line = line_;
    open_brackets_ = 0;
    for (skip_space(); open_brackets_ > 0 || !take_close(close, kind == '%'); skip_space()) {
      if (rest_.empty()) refuse("line {}: a tag is not closed by '{}'", first_line, close);
      read_token();
    }
    tokens_.push_back({TokenKind::kClose, std::string(close), tokens_.back().line});
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kAbsent) refuse("line {}: a comment is not closed", line_);
    take(end > 0 && is_one_of(rest_[end - 1], "+-") ? end - 1 : end);
    take_close("#}", true);
  }

  void read_raw(size_t tag_size) {
    take(tag_size);
    take_close("%}", false);
    size_t at = rest_.find("{%");
    while (at != kAbsent && bare_tag_length(rest_.substr(at), "endraw") == 0) at = rest_.find("{%", at + 1);
    if (at == kAbsent) refuse("line {}: 'raw' has no 'endraw'", line_);
    read_text(at);
    take(bare_tag_length(rest_, "endraw"));
    take_close("%}", true);
  }

  void read_token() {
    if (is_one_of(peek(0), "'\"")) return read_string();
    if (is_decimal(peek(0))) return read_number();
    size_t name_size = 0;
    for (std::string_view text = rest_; !text.empty(); name_size = rest_.size() - text.size()) {
      const int32_t code = take_first(text).code;
      if (code != '_' && !is_letter(code) && !is_digit(code)) break;
    }
    if (name_size > 0) return add(TokenKind::kName, take(name_size));
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(symbol)) return add(TokenKind::kSymbol, take(2));
    }
    if (!is_one_of(peek(0), "+-*/%~<>=.,:|()[]{}")) {
      refuse("line {}: unexpected character '{}'", line_, take_first(rest_).bytes);
    }
    open_brackets_ += is_one_of(peek(0), "([{") ? 1 : is_one_of(peek(0), ")]}") ? -1 : 0;
    add(TokenKind::kSymbol, take(1));
  }

  void read_number() {
    const auto after_digits = [&](size_t at) {
      while (is_decimal(peek(at)) || peek(at) == '_') ++at;
      return at;
    };
    size_t size = after_digits(0);
    if (*(rest_.data() - 1) != '.') {  // in `x.0.1` each number is an index
      if (peek(size) == '.' && is_decimal(peek(size + 1))) size = after_digits(size + 1);
      const size_t exponent = size + (is_one_of(peek(size + 1), "+-") ? 2 : 1);
      if (is_one_of(peek(size), "eE") && is_decimal(peek(exponent))) size = after_digits(exponent);
    }
    add(TokenKind::kNumber, take(size));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const int first_line = line_;
    const char quote = take(1)[0];
    std::string text;
    while (peek(0) != quote) {
      if (rest_.empty()) refuse("line {}: a string is not closed", first_line);
      const char next = take(1)[0];
      text += next == '\\' ? read_escape() : std::string(1, next);
    }
    take(1);
    tokens_.push_back({TokenKind::kString, std::move(text), first_line});
  }

  std::string read_escape() {
    const char letter = peek(0);
    if (letter >= '0' && letter <= '7')
      return read_code(std::min<size_t>(rest_.find_first_not_of("01234567"), 3), 8);
    const size_t simple = std::string_view("\\'\"abfnrtv").find(letter);
    if (simple == kAbsent && !is_one_of(letter, "xuU\n")) return "\\";
    take(1);
    if (simple != kAbsent) return {"\\'\"\a\b\f\n\r\t\v"[simple]};
    return letter == '\n' ? "" : read_code(letter == 'x' ? 2 : letter == 'u' ? 4 : 8, 16);
  }

  std::string read_code(size_t size, int base) {
    const std::string_view digits = take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    if (std::cmp_not_equal(end - digits.data(), size) || code > 0x10FFFF ||
        (code >= 0xD800 && code <= 0xDFFF)) {
      refuse("line {}: invalid character code '{}' in a string", line_, digits);
    }
    return encode(static_cast<int32_t>(code));
  }

  std::string source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  int line_ = 1;
  int open_brackets_ = 0;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(source).run(); }

}  // namespace lanner::jinja
