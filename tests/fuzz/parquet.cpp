// The input is a Parquet file.
#include "dataset/parquet.h"

#include <array>

#include "fuzz/harness.h"
#include "fuzz/scratch_folder.h"

namespace lanner::fuzz {

void run(std::string_view input) {
  constexpr auto kColumns = std::to_array<std::string_view>({"text", "messages"});
  const ScratchFolder folder;
  folder.write("data.parquet", input);
  int rows_left = 1000;  // run lengths let a tiny file hold billions
  accepts([&] {
    read_parquet(folder.path() / "data.parquet", kColumns, [&](const Json& row) {
      expect(row.is_object(), "a row is an object");
      return --rows_left > 0;
    });
  });
}

}  // namespace lanner::fuzz
