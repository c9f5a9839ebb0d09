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
namespace neondot { extern const Kernel kKernels[]; }
namespace wide { extern const Kernel kKernels[]; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const Kernel* kernels;
  const Kernel* others = nullptr;  // for the names that `kernels` lacks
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
  return found;
}

const std::vector<Isa> supported = detect();
std::atomic<size_t> active{0};

}  // namespace

const Kernel* find_kernel(std::string_view name) {
  const Isa& isa = supported[active.load(std::memory_order_relaxed)];
  for (const Kernel* kernel : {isa.kernels, isa.others}) {
    for (; kernel && kernel->name; ++kernel) {
      if (name == kernel->name) return kernel;
    }
  }
  return nullptr;
}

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
