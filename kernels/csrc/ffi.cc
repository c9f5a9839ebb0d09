// The bridge from XLA to the kernels: one handler serves them all and picks by name.
// Shapes and dtypes are checked in Python, before a call is emitted.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "call.h"
#include "isa.h"

namespace ffi = xla::ffi;

namespace jaxnets {

Index Array::size(int begin, int end) const {
  Index product = 1;
  for (int d = begin; d < end; ++d) product *= dims[d];
  return product;
}

namespace {

// Each thread works through a range of its own, which keeps its memory streams long, and then helps
// with the others'. The helpers own the job too, since one may start after the call has returned.
struct Job {
  Job(Index count, Task task, Index threads) : task(task), ranges(threads) {
    for (Index t = 0; t < threads; ++t) {
      ranges[t].next = count * t / threads;
      ranges[t].end = count * (t + 1) / threads;
    }
    std::fegetenv(&float_mode);
  }

  void work(size_t thread) {
    Index finished = 0;
    for (size_t t = 0; t < ranges.size(); ++t) {
      Range& range = ranges[(thread + t) % ranges.size()];
      for (Index i; (i = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;
           ++finished) {
        task.run(task.closure, i);
      }
    }
    done += finished;
  }

  // A result must not depend on which thread's denormal setting it met.
  void help(size_t thread) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&float_mode);
    work(thread);
    std::fesetenv(&own);
  }

  struct alignas(64) Range {
    std::atomic<Index> next;
    Index end;
  };
  const Task task;
  std::vector<Range> ranges;
  std::fenv_t float_mode;
  std::atomic<Index> done{0};
};

class XlaCall final : public Call {
 public:
  XlaCall(ffi::ThreadPool& pool, const ffi::Dictionary& attributes)
      : pool_(pool), attributes_(attributes) {}

  double number(const char* attribute) const override {
    return attributes_.get<double>(attribute).value();
  }

  int threads() const override { return std::max<int>(1, pool_.num_threads()); }

  float* scratch(Index floats) const override {
    scratch_.emplace_back(new Line[floats / 16 + 1]);
    return scratch_.back()[0].floats;
  }

  // The caller may be one of the pool's threads, so it takes work too, and waits only for tasks
  // that a helper has already begun.
  void parallel_for(Index count, Task task) const override {
    const Index workers = std::min<Index>(threads(), count);
    auto job = std::make_shared<Job>(count, task, workers);
    for (Index t = 1; t < workers; ++t) pool_.Schedule([job, t] { job->help(t); });
    job->work(0);
    for (int spins = 0; job->done.load(std::memory_order_acquire) < count;) {
      // The last task is usually microseconds from its end, which is less than a yield takes.
      spins < 50'000 ? void(++spins) : std::this_thread::yield();
    }
  }

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  mutable std::vector<std::unique_ptr<Line[]>> scratch_;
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
  for (const Kernel* kernel = active_kernels(); kernel->name; ++kernel) {
    if (*name == kernel->name) {
      try {
        kernel->run(call);
      } catch (const std::bad_alloc&) {
        return {ffi::ErrorCode::kResourceExhausted, "out of memory in " + std::string(*name)};
      }
      std::atomic_thread_fence(std::memory_order_seq_cst);  // drains stores that bypass the cache
      return ffi::Error::Success();
    }
  }
  return ffi::Error::InvalidArgument("no jaxnets kernel is named " + std::string(*name));
}

XLA_FFI_DEFINE_HANDLER(
    handler, dispatch,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace jaxnets

JAXNETS_EXPORT XLA_FFI_Error* jaxnets_handler(XLA_FFI_CallFrame* frame) {
  return jaxnets::handler(frame);
}
