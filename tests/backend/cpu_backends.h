#pragma once

#include <fmt/core.h>

#include <cstdlib>

#include "backend/backend_cases.h"
#include "backend/cpu/cpu_backend.h"
#include "base/system.h"
#include "lanner/error.h"

namespace lanner {

// Sets LANNER_CPU_ISA while it lives.
class ForcedIsa {
 public:
  explicit ForcedIsa(const std::string& name) { setenv(kVariable, name.c_str(), 1); }
  ~ForcedIsa() { setenv(kVariable, before_.c_str(), 1); }

 private:
  static constexpr const char* kVariable = "LANNER_CPU_ISA";
  std::string before_ = environment(kVariable).value_or("");
};

inline std::vector<BackendUnderTest> cpu_backends() {
  std::vector<BackendUnderTest> backends;
#ifdef __aarch64__
  const auto names = {"portable", "neon_dotprod"};
#else
  const auto names = {"portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"};
#endif
  for (const std::string isa : names) {
    const auto make = [isa](const BackendOptions& options) -> std::unique_ptr<Backend> {
      const ForcedIsa forced(isa);
      try {
        return make_cpu_backend(options);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kUnsupported) throw;
        return nullptr;
      }
    };
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      backends.push_back({fmt::format("{}_{}", isa, to_string(dtype)), dtype, make, true});
    }
  }
  return backends;
}

}  // namespace lanner
