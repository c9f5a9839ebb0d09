#include "isa.h"

#include <atomic>
#include <cstddef>
#include <vector>

#ifdef JAXNETS_avx2
#include <cpuid.h>
#endif
#ifdef JAXNETS_neondot
#include <sys/auxv.h>
#endif

using std::size_t;

namespace jaxnets {

// clang-format off
namespace baseline { extern const Kernel kKernels[]; }
namespace avx2 { extern const Kernel kKernels[]; }
namespace avxvnni { extern const Kernel kKernels[]; }
namespace avx512 { extern const Kernel kKernels[]; }
namespace avx512vnni { extern const Kernel kKernels[]; }
namespace avx512bf16 { extern const Kernel kKernels[]; }
namespace neondot { extern const Kernel kKernels[]; }
namespace neonbf16 { extern const Kernel kKernels[]; }
namespace pairs { extern const Kernel kKernels[]; }
namespace wide { extern const Kernel kKernels[]; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const Kernel* kernels;
  const Kernel* others = nullptr;  // for the names that `kernels` lacks
  const Kernel* paired = nullptr;  // those with the dot product of bfloat16, which come first
};

// Returns the instruction sets that this CPU and this build support, fastest first.
std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef JAXNETS_avx2
  __builtin_cpu_init();
  unsigned a, b, c, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c) {
#ifdef JAXNETS_avx512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        found.push_back({"avx512vnni", avx512vnni::kKernels, avx512::kKernels});
      }
      found.push_back({"avx512", avx512::kKernels});
#ifdef JAXNETS_avx512bf16
      constexpr unsigned kHasBfloat16 = 1 << 5;
      if (found.size() > 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kHasBfloat16) {
        // AMD's dot product has twice the rate of float32, and Intel's has half.
        found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(),
                     {"avx512bf16", avx512vnni::kKernels, avx512::kKernels, avx512bf16::kKernels});
      }
#endif
    }
#endif
#ifdef JAXNETS_avxvnni
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) {
      found.push_back({"avxvnni", avxvnni::kKernels, avx2::kKernels});
    }
#endif
    found.push_back({"avx2", avx2::kKernels});
  }
  found.push_back({"sse2", baseline::kKernels});
#elif defined(__aarch64__)
#ifdef JAXNETS_neondot
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
#ifdef JAXNETS_neonbf16
    constexpr unsigned long kHasBfloat16 = 1 << 14;  // older headers lack HWCAP2_BF16
    if (getauxval(AT_HWCAP2) & kHasBfloat16) {
      found.push_back({"neonbf16", neondot::kKernels, baseline::kKernels, neonbf16::kKernels});
    }
#endif
    found.push_back({"neondot", neondot::kKernels, baseline::kKernels});
  }
#endif
  found.push_back({"neon", baseline::kKernels});
#else
  found.push_back({"generic", baseline::kKernels});
#endif
#ifdef JAXNETS_wide
  found.push_back({"wide", wide::kKernels});
#endif
#ifdef JAXNETS_pairs
  found.push_back({"pairs", baseline::kKernels, nullptr, pairs::kKernels});
#endif
  return found;
}

const std::vector<Isa> supported = detect();
std::atomic<size_t> active{0};

const Kernel* find(std::string_view name, bool may_pair) {
  const Isa& isa = supported[active.load(std::memory_order_relaxed)];
  for (const Kernel* kernel : {may_pair ? isa.paired : nullptr, isa.kernels, isa.others}) {
    for (; kernel && kernel->name; ++kernel) {
      if (name == kernel->name) return kernel;
    }
  }
  return nullptr;
}

}  // namespace

const Kernel* find_kernel(std::string_view name) { return find(name, true); }

void run_without_pairs(const char* kernel, const Call& call) { find(kernel, false)->run(call); }

// The name of the i-th supported instruction set, or null past the last.
JAXNETS_EXPORT const char* jaxnets_isa_name(size_t i) {
  return i < supported.size() ? supported[i].name : nullptr;
}

JAXNETS_EXPORT void jaxnets_use_isa(size_t i) {
  if (i < supported.size()) active.store(i, std::memory_order_relaxed);
}

// The name of the i-th kernel, for i up to the first that gives null.
JAXNETS_EXPORT const char* jaxnets_kernel_name(size_t i) { return baseline::kKernels[i].name; }

}  // namespace jaxnets
