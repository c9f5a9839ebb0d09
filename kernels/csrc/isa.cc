#include "isa.h"

#include <atomic>
#include <cstddef>
#include <vector>

using std::size_t;

namespace jaxnets {

// clang-format off
namespace baseline { extern const Kernel kKernels[]; }
namespace avx2 { extern const Kernel kKernels[]; }
namespace avx512 { extern const Kernel kKernels[]; }
namespace wide { extern const Kernel kKernels[]; }
// clang-format on

namespace {

struct Isa {
  const char* name;
  const Kernel* kernels;
};

// Fastest first.
std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef JAXNETS_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef JAXNETS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", avx512::kKernels});
    }
#endif
    found.push_back({"avx2", avx2::kKernels});
  }
  found.push_back({"sse2", baseline::kKernels});
#elif defined(__aarch64__)
  found.push_back({"neon", baseline::kKernels});
#else
  found.push_back({"generic", baseline::kKernels});
#endif
#ifdef JAXNETS_WIDE
  found.push_back({"wide", wide::kKernels});
#endif
  return found;
}

const std::vector<Isa> supported = detect();
std::atomic<size_t> active{0};

}  // namespace

const Kernel* find_kernel(std::string_view name) {
  const Kernel* kernel = supported[active.load(std::memory_order_relaxed)].kernels;
  while (kernel->name && name != kernel->name) ++kernel;
  return kernel->name ? kernel : nullptr;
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
