// `make test-aarch64` runs the kernels' own tests on another processor's kernels. JAX stays native
// and loads `proxy.cc`, which sends each call down a pipe to `server.cc` under an emulator.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

#include "../../kernels/csrc/isa.h"

namespace jaxnets {

enum class Message : char { kIsaName, kKernelName, kUseIsa, kCall, kAttribute, kResults };

inline size_t bytes_of(const Array& array) {
  return array.elements * (array.dtype == DType::kInt8       ? 1
                           : array.dtype == DType::kBfloat16 ? 2
                                                             : 4);
}

// Both ends are 64-bit and little-endian. If either stops, so does the other.
struct Wire {
  FILE *in, *out;

  void write(const void* data, size_t bytes) const {
    if (bytes && std::fwrite(data, bytes, 1, out) != 1) std::_Exit(1);
  }
  void read(void* data, size_t bytes) const {
    std::fflush(out);
    if (bytes && std::fread(data, bytes, 1, in) != 1) std::_Exit(1);
  }

  template <class T>
  void put(T value) const {
    write(&value, sizeof value);
  }
  template <class T>
  T get() const {
    T value;
    return read(&value, sizeof value), value;
  }

  void put_text(std::string_view text) const { put(text.size()), write(text.data(), text.size()); }
  std::string get_text() const {
    std::string text(get<size_t>(), 0);
    return read(text.data(), text.size()), text;
  }
};

}  // namespace jaxnets
