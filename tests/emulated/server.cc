// Runs the calls that `proxy.cc` sends to its standard input.
#include <cstring>
#include <map>

#include "../../kernels/csrc/threaded_call.h"
#include "wire.h"

extern "C" const char* jaxnets_isa_name(size_t);
extern "C" const char* jaxnets_kernel_name(size_t);
extern "C" void jaxnets_use_isa(size_t);

namespace jaxnets {
namespace {

const Wire proxy{stdin, stdout};

class ReceivedCall final : public ThreadedCall {
 public:
  ReceivedCall() {
    for (Array& operand : operands) receive(operand), proxy.read(operand.data, bytes_of(operand));
    for (Array& result : results) receive(result);
  }

  // Kernels read attributes on the calling thread only.
  double number(const char* attribute) const override {
    proxy.put(Message::kAttribute), proxy.put_text(attribute);
    return proxy.get<double>();
  }
  int threads() const override { return 2; }

 private:
  void schedule(std::function<void()> work) const override { std::thread(work).detach(); }

  void receive(Array& array) {
    array = proxy.get<Array>();
    auto* const dims = reinterpret_cast<Index*>(scratch(2 * array.rank));
    proxy.read(dims, array.rank * sizeof(Index));
    array.dims = dims;
    if (!array.data) return;
    // A result that updates an operand in place has that operand's address, here as in the proxy.
    void*& own = copies_[{array.data, bytes_of(array)}];
    if (!own) {
      own = scratch(bytes_of(array) / 4 + 1);
      std::memset(own, 0xff, bytes_of(array));  // NaN, where a kernel writes nothing
    }
    array.data = own;
  }

  std::map<std::pair<void*, size_t>, void*> copies_;
};

void serve(Message message) {
  if (message == Message::kCall) {
    const Kernel& kernel = *find_kernel(proxy.get_text());
    const ReceivedCall call;
    if (!call.run(kernel)) std::abort();
    proxy.put(Message::kResults);
    for (const Array& result : call.results) proxy.write(result.data, bytes_of(result));
    return;
  }
  const auto i = proxy.get<size_t>();
  if (message == Message::kUseIsa) jaxnets_use_isa(i);
  const char* name = (message == Message::kKernelName ? jaxnets_kernel_name : jaxnets_isa_name)(i);
  proxy.put_text(name ? name : "");
}

}  // namespace
}  // namespace jaxnets

int main() {
  while (true) jaxnets::serve(jaxnets::proxy.get<jaxnets::Message>());
}
