#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "base/bom.h"
#include "base/error.h"

namespace lanner {

UniqueFd::~UniqueFd() {
  if (fd_ >= 0) close(fd_);
}

UniqueFd open_for_reading(const std::filesystem::path& path) {
  UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.get() < 0) fail_errno("cannot open " + path.string());
  return file;
}

std::string read_file(const std::filesystem::path& path) {
  const UniqueFd file = open_for_reading(path);
  std::string content;
  std::array<char, 1 << 16> block;
  while (const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()))) {
    if (count < 0) fail_errno("cannot read " + path.string());
    content.append(block.data(), count);
  }
  return content;
}

std::string read_text_file(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  std::string text;
  text.reserve(bytes.size());
  for (size_t i = bytes.size() - without_bom(bytes).size(); i < bytes.size(); ++i) {
    if (bytes[i] != '\r' || bytes[i + 1] != '\n') text += bytes[i];
  }
  return text;
}

Json read_json_file(const std::filesystem::path& path) {
  const std::string text = read_file(path);
  try {
    return Json::parse(text);
  } catch (const Error& error) {
    fail(ErrorKind::kBadFile, "{}: {}", path.string(), error.what());
  }
}

Json read_optional_json_file(const std::filesystem::path& path) {
  // A dangling link, as a damaged hub cache has, is an error and not an absent file.
  std::error_code ignored;
  return exists(symlink_status(path, ignored)) ? read_json_file(path) : Json();
}

}  // namespace lanner
