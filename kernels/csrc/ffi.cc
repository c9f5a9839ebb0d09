// Connects XLA to the kernels. A single FFI handler serves every kernel and looks it up by name.
// Shapes and dtypes are checked in Python, before a call is emitted.
#include "xla/ffi/api/ffi.h"

#include <string>
#include <string_view>

#include "isa.h"
#include "threaded_call.h"

namespace ffi = xla::ffi;

namespace jaxnets {

namespace {

class XlaCall final : public ThreadedCall {
 public:
  XlaCall(ffi::ThreadPool& pool, Attributes attributes) : pool_(pool), attributes_(attributes) {}

  double number(const char* attribute) const override { return attributes_[attribute]; }

  int threads() const override { return std::clamp<int>(pool_.num_threads(), 1, thread_limit); }

 private:
  void schedule(std::function<void()> work) const override { pool_.Schedule(std::move(work)); }

  ffi::ThreadPool& pool_;
  const Attributes attributes_;
};

Array view(const ffi::AnyBuffer& buffer) {
  const auto type = buffer.element_type();
  const DType dtype = type == ffi::F32            ? DType::kFloat32
                      : ffi::ByteWidth(type) == 2 ? DType::kBfloat16
                      : ffi::ByteWidth(type) == 1 ? DType::kInt8
                                                  : DType::kInt32;
  const auto dims = buffer.dimensions();
  return {buffer.untyped_data(), dtype, dims.begin(), static_cast<int>(dims.size()),
          Index(buffer.element_count())};
}

ffi::Error dispatch(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    std::string_view name, std::string_view names, ffi::Span<const double> values) {
  if (std::max(operands.size(), results.size()) > Call::kMaxArrays) {
    return ffi::Error::InvalidArgument("too many arrays for a jaxnets kernel");
  }
  XlaCall call(pool, {names, values.begin()});
  for (size_t i = 0; i < operands.size(); ++i) {
    call.operands[i] = view(*operands.get<ffi::AnyBuffer>(i));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(i);
    call.results[i] = view(buffer);
    const auto is_aliased = [&](const Array& a) { return a.data == call.results[i].data; };
    if (std::none_of(call.operands, call.operands + operands.size(), is_aliased)) {
      advise_huge_pages(buffer.untyped_data(), buffer.size_bytes(), kHugePage / 4);
    }
  }
  const Kernel* kernel = find_kernel(name);
  if (!kernel)
    return ffi::Error::InvalidArgument("no jaxnets kernel is named " + std::string(name));
  if (call.run(*kernel)) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted, "out of memory in " + std::string(name)};
}

XLA_FFI_DEFINE_HANDLER(handler, dispatch,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("kernel")
                           .Attr<std::string_view>("names")
                           .Attr<ffi::Span<const double>>("values"));

}  // namespace
}  // namespace jaxnets

JAXNETS_EXPORT XLA_FFI_Error* jaxnets_handler(XLA_FFI_CallFrame* frame) {
  return jaxnets::handler(frame);
}
