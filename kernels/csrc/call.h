// What a kernel sees of one call, from XLA or straight from Python.
//
// This header is shared by code compiled for different instruction sets, so it defines no inline
// function: the linker could keep the AVX-512 copy of one and use it on every CPU.
#pragma once

#include <cstdint>

namespace jaxnets {

using Index = int64_t;

// Every type but float32 is named by its size alone: kInt8 stands for booleans too.
enum class DType { kFloat32, kBfloat16, kInt32, kInt8 };

// A dense row-major buffer. An operand that was left out has null `data`.
struct Array {
  void* data;
  DType dtype;
  const int64_t* dims;
  int rank;
  Index elements;

  Index size(int begin, int end) const;  // the product of dims[begin:end]
};

// A borrowed callable.
struct Task {
  void (*run)(const void* closure, Index i, Index worker);
  const void* closure;
};

class Call {
 public:
  static constexpr int kMaxArrays = 24;
  Array operands[kMaxArrays] = {};
  Array results[kMaxArrays] = {};

  virtual double number(const char* attribute) const = 0;
  virtual int threads() const = 0;
  // Allocates cache-aligned floats that last until the kernel returns. A task must not call it.
  virtual float* scratch(Index floats) const = 0;
  // Runs task(0) ... task(count - 1) on `workers` threads, in any order, and waits for them.
  virtual void parallel_for(Index count, Index workers, Task task) const = 0;

 protected:
  ~Call() = default;
};

struct Kernel {
  const char* name;
  void (*run)(const Call&);
};

// For a kernel that has the dot product of bfloat16: hands the call to the one that lacks it.
void run_without_pairs(const char* kernel, const Call& call);

}  // namespace jaxnets
