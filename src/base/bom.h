#pragma once

#include <string_view>

namespace lanner {

// The byte order mark, which editors on Windows put before UTF-8.
constexpr std::string_view kBom = "\xEF\xBB\xBF";

constexpr std::string_view without_bom(std::string_view text) {
  return text.starts_with(kBom) ? text.substr(kBom.size()) : text;
}

}  // namespace lanner
