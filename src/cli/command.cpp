#include "cli/command.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <sstream>

#include "base/bom.h"

namespace lanner {
namespace {

std::string with_default(std::string help, const std::string& value) {
  return value.empty() ? std::move(help) : fmt::format("{} (default {})", help, value);
}

// No client could present such a key, and a line break would end the header that it is sent in.
void check_key(const std::string& key) {
  if (key.starts_with(' ') || key.ends_with(' ') ||
      std::ranges::any_of(key, [](unsigned char c) { return std::iscntrl(c) != 0; }))
    fail(ErrorKind::kInvalidArgument, "a key cannot hold a control character, or begin or end with a space");
}

}  // namespace

Flags operator+(Flags first, const Flags& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Flags in_group(const std::string& heading, Flags flags) {
  for (Flag& flag : flags) flag.group = heading;
  return flags;
}

Flag required(Flag flag) {
  flag.required = true;
  return flag;
}

Flag secret(Flag flag, std::string variable) {
  flag.help += fmt::format("; or set {}", variable);
  flag.variable = std::move(variable);
  flag.apply = [apply = flag.apply](const std::string& key) {
    check_key(key);
    apply(key);
  };
  return flag;
}

// A secret that was made from a file keeps that file's BOM and line ends.
std::vector<std::string> values_in_environment(const Flag& flag) {
  constexpr const char* kSpace = " \t\r";
  const char* const text = flag.variable.empty() ? nullptr : std::getenv(flag.variable.c_str());
  if (text == nullptr) return {};
  std::istringstream lines{std::string(without_bom(text))};
  std::vector<std::string> values;
  for (std::string line; std::getline(lines, line);) {
    line.erase(line.find_last_not_of(kSpace) + 1).erase(0, line.find_first_not_of(kSpace));
    if (!line.empty()) values.push_back(std::move(line));
  }
  if (values.size() > 1 && flag.arity != Arity::kMany)
    fail(ErrorKind::kInvalidArgument, "expected one line, found {}", values.size());
  if (values.empty()) values.emplace_back();
  return values;
}

Operand model_operand(std::string& target) { return {"MODEL", "A model folder or a hub id", &target}; }

Flag switch_flag(std::string name, bool& target, bool value, std::string help) {
  return {std::move(name), Arity::kSwitch, "", std::move(help),
          [&target, value](const std::string& /*none*/) { target = value; }};
}

Flag text_flag(std::string name, std::string value_name, std::string& target, std::string help) {
  return {std::move(name), Arity::kOne, std::move(value_name), with_default(std::move(help), target),
          [&target](const std::string& text) { target = text; }};
}

Flag list_flag(std::string name, std::string value_name, std::vector<std::string>& target, std::string help) {
  return {std::move(name), Arity::kMany, std::move(value_name), std::move(help),
          [&target](const std::string& text) {
            if (text.empty()) fail(ErrorKind::kInvalidArgument, "a value is empty");
            target.push_back(text);
          }};
}

Flag choice_flag(std::string name, const std::vector<std::string>& choices, std::string& target,
                 std::string help) {
  return {std::move(name), Arity::kOne, fmt::format("{}", fmt::join(choices, "|")),
          with_default(std::move(help), target), [&target, choices](const std::string& text) {
            if (std::ranges::find(choices, text) == choices.end()) {
              fail(ErrorKind::kInvalidArgument, "expected one of {}, found '{}'", fmt::join(choices, ", "),
                   text);
            }
            target = text;
          }};
}

}  // namespace lanner
