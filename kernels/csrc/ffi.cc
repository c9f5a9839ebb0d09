// The bridge from XLA to the kernels: one handler serves them all and picks by name.
// Shapes and dtypes are checked in Python, before a call is emitted.
#include "xla/ffi/api/ffi.h"

#include <string>
#include <string_view>

#include "isa.h"
#include "threaded_call.h"

namespace ffi = xla::ffi;

namespace jaxnets {

Index Array::size(int begin, int end) const {
  Index product = 1;
  for (int d = begin; d < end; ++d) product *= dims[d];
  return product;
}

namespace {

class XlaCall final : public ThreadedCall {
 public:
  XlaCall(ffi::ThreadPool& pool, const ffi::Dictionary& attributes)
      : pool_(pool), attributes_(attributes) {}

  double number(const char* attribute) const override {
    return attributes_.get<double>(attribute).value();
  }

  int threads() const override { return std::max<int>(1, pool_.num_threads()); }

 private:
  void schedule(std::function<void()> work) const override { pool_.Schedule(std::move(work)); }

  ffi::ThreadPool& pool_;
  const ffi::Dictionary& attributes_;
};

Array view(const ffi::AnyBuffer& buffer) {
  const auto type = buffer.element_type();
  const DType dtype = type == ffi::F32    ? DType::kFloat32
                      : type == ffi::BF16 ? DType::kBfloat16
                                          : DType::kOther;
  const auto dims = buffer.dimensions();
  return {buffer.untyped_data(), dtype, dims.begin(), static_cast<int>(dims.size()),
          Index(buffer.element_count())};
}

ffi::Error dispatch(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary attributes) {
  const auto name = attributes.get<std::string_view>("kernel");
  if (name.has_error()) return name.error();
  if (std::max(operands.size(), results.size()) > Call::kMaxArrays) {
    return ffi::Error::InvalidArgument("too many arrays for a jaxnets kernel");
  }
  XlaCall call(pool, attributes);
  for (size_t i = 0; i < operands.size(); ++i) {
    call.operands[i] = view(*operands.get<ffi::AnyBuffer>(i));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call.results[i] = view(**results.get<ffi::AnyBuffer>(i));
  }
  const Kernel* kernel = find_kernel(*name);
  if (!kernel)
    return ffi::Error::InvalidArgument("no jaxnets kernel is named " + std::string(*name));
  if (call.run(*kernel)) return ffi::Error::Success();
  return {ffi::ErrorCode::kResourceExhausted, "out of memory in " + std::string(*name)};
}

XLA_FFI_DEFINE_HANDLER(
    handler, dispatch,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace jaxnets

JAXNETS_EXPORT XLA_FFI_Error* jaxnets_handler(XLA_FFI_CallFrame* frame) {
  return jaxnets::handler(frame);
}
