#include "cli/terminal.h"

#include <editline/readline.h>
#include <unistd.h>

#include <algorithm>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>

#include "base/bom.h"
#include "base/error.h"

namespace lanner {

std::string defuse_controls(std::string_view text) {
  std::string safe;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '\r') continue;
    // U+0080 to U+009F, which terminals take as short forms of escape sequences.
    if (byte == 0xC2 && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80) {
      safe += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[++i]));
    } else if ((byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7F) {
      safe += fmt::format("\\x{:02x}", byte);
    } else {
      safe += text[i];
    }
  }
  return safe;
}

void print_now(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_errno("writing to standard output");
  }
}

void print_notice(std::string_view message) {
  std::string line = defuse_controls(message);
  std::ranges::replace(line, '\n', ' ');
  std::cerr << "lanner: " + line + "\n";
}

LineReader::LineReader() : interactive_(isatty(STDIN_FILENO) == 1 && isatty(STDOUT_FILENO) == 1) {
  // Models take UTF-8, and in the C locale of a bare container libedit would drop all but ASCII.
  if (interactive_) std::setlocale(LC_CTYPE, "C.UTF-8");
}

std::optional<std::string> LineReader::read(const char* prompt) {
  if (interactive_) {
    const std::unique_ptr<char, decltype(&std::free)> typed(readline(prompt), &std::free);
    if (!typed) return std::nullopt;
    if (*typed != '\0') add_history(typed.get());
    return typed.get();
  }
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  if (std::exchange(at_start_, false)) line = without_bom(line);
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

}  // namespace lanner
