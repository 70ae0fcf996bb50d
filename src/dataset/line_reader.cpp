#include "dataset/line_reader.h"

#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <memory>
#include <string>

#include "base/bom.h"
#include "base/error.h"
#include "base/file.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = 1 << 17;
// Returns whether it wants more.
using BlockSink = std::function<bool(std::string_view)>;

// These return whether they reached the end of the file.
bool read_plain(const fs::path& path, const BlockSink& sink) {
  const UniqueFd file = open_for_reading(path);
  std::string block(kBlockBytes, '\0');
  while (const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()))) {
    if (count < 0) fail_errno("cannot read it");
    if (!sink({block.data(), static_cast<size_t>(count)})) return false;
  }
  return true;
}

bool read_gzip(const fs::path& path, const BlockSink& sink) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) fail_errno("cannot open it");
  std::string block(kBlockBytes, '\0');
  for (int count = 0; (count = gzread(file.get(), block.data(), kBlockBytes)) > 0;) {
    if (!sink({block.data(), static_cast<size_t>(count)})) return false;
  }
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (status != Z_OK) fail(ErrorKind::kBadFile, "its gzip data is cut short or damaged");
  return true;
}

bool read_zstd(const fs::path& path, const BlockSink& sink) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  std::string block(kBlockBytes, '\0');
  size_t awaited = 0;
  const bool ended = read_plain(path, [&](std::string_view stored) {
    // zstd leaves a frame's last byte unread until it has given out all of the frame.
    for (ZSTD_inBuffer in{stored.data(), stored.size(), 0}; in.pos < in.size;) {
      ZSTD_outBuffer out{block.data(), block.size(), 0};
      awaited = ZSTD_decompressStream(context.get(), &out, &in);
      if (ZSTD_isError(awaited) != 0) fail(ErrorKind::kBadFile, "zstd: {}", ZSTD_getErrorName(awaited));
      if (!sink({block.data(), out.pos})) return false;
    }
    return true;
  });
  if (ended && awaited != 0) fail(ErrorKind::kBadFile, "its zstd data is cut short");
  return ended;
}

}  // namespace

void read_lines(const fs::path& path, const std::function<bool(std::string_view, int64_t)>& visit) {
  std::string pending;
  int64_t number = 1;
  bool is_cut = false;  // the line has been visited, and the rest of it is dropped
  const auto visit_pending = [&] {
    std::string_view line = pending;
    // On any line, as files get joined.
    line = without_bom(line);
    while (!is_cut && line.ends_with('\r')) line.remove_suffix(1);
    const bool wants_more = visit(line.substr(0, kMaxLineBytes + 1), number++);
    pending.clear();
    return wants_more;
  };
  const auto read = path.extension() == ".gz"    ? read_gzip
                    : path.extension() == ".zst" ? read_zstd
                                                 : read_plain;
  const bool ended = read(path, [&](std::string_view block) {
    for (size_t end = 0; (end = block.find('\n')) != std::string_view::npos; block.remove_prefix(end + 1)) {
      if (std::exchange(is_cut, false)) continue;
      pending += block.substr(0, end);
      if (!visit_pending()) return false;
    }
    if (is_cut) return true;
    pending += block;
    is_cut = pending.size() > kBom.size() + kMaxLineBytes + 1;
    return !is_cut || visit_pending();
  });
  if (ended && !is_cut) visit_pending();
}

bool is_compressed(const fs::path& path) { return path.extension() == ".gz" || path.extension() == ".zst"; }

bool is_blank_line(std::string_view line) {
  return line.size() <= kMaxLineBytes && line.find_first_not_of(" \t\r") == std::string_view::npos;
}

}  // namespace lanner
