// Runs kernels straight on NumPy's memory. Through XLA a call would cost more than a small network
// does, its input and output would each be copied, and each new shape would be compiled.
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "isa.h"
#include "threaded_call.h"

namespace jaxnets {
namespace {

// A thread pool for calls that bypass XLA and so cannot use its pool. It starts its threads when
// they are first needed, and is never destroyed, because they outlive `main`.
class Pool {
 public:
  static Pool& instance() {
    static std::atomic<Pool*> shared;
    Pool* pool = shared.load();
    if (pool && pool->process_ == getpid()) return *pool;
    auto fresh = std::make_unique<Pool>();  // the first, or the first since a fork
    return shared.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void schedule(std::function<void()> work, int most_threads) {
    {
      const std::lock_guard lock(mutex_);
      try {
        if (threads_ < most_threads) std::thread([this] { serve(); }).detach(), ++threads_;
      } catch (const std::system_error&) {
        if (!threads_) return;  // the caller does all the work
      }
      queue_.push_back(std::move(work));
      ++waiting_;
    }
    wake_.notify_one();
  }

 private:
  void serve() {
    using Clock = std::chrono::steady_clock;
    while (true) {
      // Spin briefly: the next call often comes sooner than a sleeping thread wakes.
      const auto deadline = Clock::now() + std::chrono::microseconds(200);
      while (!waiting_ && Clock::now() < deadline) continue;
      std::unique_lock lock(mutex_, std::try_to_lock);
      while (!lock && !lock.try_lock()) std::this_thread::yield();
      wake_.wait(lock, [this] { return !queue_.empty(); });
      const auto work = std::move(queue_.front());
      queue_.pop_front();
      --waiting_;
      lock.unlock();
      work();
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  std::atomic<int> waiting_{0};
  int threads_ = 0;
};

class DirectCall final : public ThreadedCall {
 public:
  explicit DirectCall(Attributes attributes = {}) : attributes_(attributes) {}

  double number(const char* attribute) const override { return attributes_[attribute]; }
  int threads() const override { return thread_limit; }

 private:
  void schedule(std::function<void()> work) const override {
    Pool::instance().schedule(std::move(work), thread_limit - 1);
  }

  const Attributes attributes_;
};

// Flushes denormals to zero within its scope, as XLA does. On x86 one can cost a hundred cycles.
class FlushDenormals {
#ifdef __SSE2__
 public:
  FlushDenormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// The arguments that stay the same from call to call. `_Stack` in `native/direct.py` mirrors it.
struct Stack {
  int32_t* program;
  float* weights;
  Index floats, steps, inputs, outputs, rounds;
};

}  // namespace

// Runs the stack on `rows` rows of x, and writes y. Returns false if memory ran out.
JAXNETS_EXPORT bool jaxnets_dense_stack(const Stack* stack, float* x, float* y, Index rows) {
  const Index in[] = {1, rows, stack->inputs}, out[] = {1, rows, stack->outputs};
  const Index program[] = {stack->steps, 2};
  DirectCall call;
  call.operands[0] = {x, DType::kFloat32, in, 3, rows * stack->inputs};
  call.operands[1] = {stack->program, DType::kInt32, program, 2, 2 * stack->steps};
  call.operands[2] = {stack->weights, DType::kFloat32, &stack->floats, 1, stack->floats};
  call.results[0] = {y, DType::kFloat32, out, 3, rows * stack->outputs};
  [[maybe_unused]] const FlushDenormals flush;
  return call.run(*find_kernel(stack->rounds ? "dense_stack_bfloat16" : "dense_stack"));
}

// Runs any kernel, on `operands` arrays and then `results` more. Returns false if memory ran out.
JAXNETS_EXPORT bool jaxnets_run(const char* kernel, const Array* arrays, int operands, int results,
                                const char* names, const double* values) {
  DirectCall call({names, values});
  std::copy_n(arrays, operands, call.operands);
  std::copy_n(arrays + operands, results, call.results);
  return call.run(*find_kernel(kernel));
}

JAXNETS_EXPORT void jaxnets_limit_threads(int most) {
  thread_limit = std::clamp(most, 1, kMostThreads);
}

}  // namespace jaxnets
