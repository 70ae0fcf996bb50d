#include "backend/cpu/instruction_sets.h"

#include <string>
#include <vector>

#include "base/error.h"
#include "base/system.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace lanner::cpu {

// kernels/kernels.cpp, compiled once for each.
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels, avx512_bf16_kernels,
    amx_kernels, neon_dotprod_kernels;

namespace {

#ifdef __x86_64__
// Linux, from 5.16, lends the matrix registers to a process that asks.
bool obtain_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // older headers lack them
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Fastest first.
std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found = {&portable_kernels};
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.insert(found.begin(), &avx2_kernels);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.insert(found.begin(), &avx512_kernels);
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.insert(found.begin(), &avx512_vnni_kernels);
  if (__builtin_cpu_supports("avx512bf16")) {
    // Since Sapphire Rapids, Intel runs vdpbf16ps slower than the two FMAs that it replaces.
    found.insert(found.begin() + (__builtin_cpu_is("intel") ? 1 : 0), &avx512_bf16_kernels);
    if (obtain_amx()) found.insert(found.begin(), &amx_kernels);
  }
#elif defined(__aarch64__)
  // Every 64-bit Arm has NEON, so the portable kernels use it.
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) found.insert(found.begin(), &neon_dotprod_kernels);
#endif
  return found;
}

}  // namespace

const Kernels& choose_kernels() {
  const std::vector<const Kernels*> runnable = runnable_kernels();
  const std::optional<std::string> wanted = environment("LANNER_CPU_ISA");
  if (!wanted) return *runnable.front();
  std::string choices;
  for (const Kernels* kernels : runnable) {
    if (*wanted == kernels->name) return *kernels;
    choices += fmt::format("{}{}", choices.empty() ? "" : ", ", kernels->name);
  }
  if (*wanted == "avx2" || *wanted == "avx512" || *wanted == "avx512_vnni" || *wanted == "avx512_bf16" ||
      *wanted == "amx" || *wanted == "neon_dotprod") {
    fail(ErrorKind::kUnsupported, "LANNER_CPU_ISA is {}, which this processor lacks; it runs {}", *wanted,
         choices);
  }
  fail(ErrorKind::kInvalidArgument, "LANNER_CPU_ISA is '{}', which is unknown; this processor runs {}",
       *wanted, choices);
}

}  // namespace lanner::cpu
