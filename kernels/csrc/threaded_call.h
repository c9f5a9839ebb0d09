// The part of a call that is the same from XLA and from Python: scratch space, and shared work.
// It is compiled only for the baseline instruction set.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "call.h"

namespace jaxnets {

constexpr int kMostThreads = 256;
inline std::atomic<int> thread_limit{1};  // Python sets it on loading the library

// One `parallel_for`. Each thread works through its own range of tasks, which keeps its memory
// streams long, and then steals from the other ranges. The helper threads share ownership of the
// job, since one may start after the call has returned.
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
        task.run(task.closure, i, thread);
      }
    }
    done += finished;
  }

  // Works in the caller's floating-point mode, so that all threads treat denormals alike.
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

// A helper thread that has finished a job spins here briefly for the next, which in a small model
// comes sooner than a sleeping thread wakes.
class alignas(64) Standby {
 public:
  // Helps with this job, and then with each one that is handed over in time.
  static void serve(std::shared_ptr<Job> job, size_t thread) {
    for (; job; job = of(thread).wait()) job->help(thread);
  }

  // Gives the job to a waiting helper. Returns false if none is waiting.
  static bool hand_over(const std::shared_ptr<Job>& job, size_t thread) {
    Standby& standby = of(thread);
    if (!standby.change(kWaiting, kClaimed)) return false;
    standby.job_ = job;
    standby.state_.store(kReady, std::memory_order_release);
    return true;
  }

 private:
  enum State { kVacant, kWaiting, kClaimed, kReady };

  static Standby& of(size_t thread) {
    static auto* const all = new Standby[kMostThreads];  // helpers outlive `main`
    return all[thread];
  }

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::shared_ptr<Job> wait() {
    using Clock = std::chrono::steady_clock;
    if (!change(kVacant, kWaiting)) return nullptr;
    const auto deadline = Clock::now() + std::chrono::microseconds(50);
    while (state_.load(std::memory_order_acquire) != kReady) {
      if (Clock::now() > deadline && change(kWaiting, kVacant)) return nullptr;
    }
    std::shared_ptr<Job> job = std::move(job_);
    state_.store(kVacant, std::memory_order_release);
    return job;
  }

  std::atomic<State> state_{kVacant};
  std::shared_ptr<Job> job_;
};

// A call's attributes: their names, each followed by a space, and their values in that order. They
// lie in two or three cache lines, which matters once a large model's weights have passed through.
struct Attributes {
  std::string_view names;
  const double* values;

  // Returns NaN if there is no such attribute.
  double operator[](std::string_view name) const {
    const double* value = values;
    for (size_t begin = 0, end; (end = names.find(' ', begin)) != names.npos; begin = end + 1) {
      if (names.substr(begin, end - begin) == name) return *value;
      ++value;
    }
    return std::numeric_limits<double>::quiet_NaN();
  }
};

constexpr size_t kHugePage = 2 << 20;

// Requests huge pages for a block that has at least `fewest` bytes, as NumPy does for its arrays.
// A large program's working memory is newly allocated on every run, and 4 KB page faults on it
// take a fifth of a training step.
inline void advise_huge_pages([[maybe_unused]] void* data, size_t bytes, size_t fewest) {
  if (bytes < fewest) return;
#ifdef MADV_HUGEPAGE
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = begin / kHugePage * kHugePage, end = begin + bytes + kHugePage - 1;
  madvise(reinterpret_cast<void*>(first), end / kHugePage * kHugePage - first, MADV_HUGEPAGE);
#endif
}

class ThreadedCall : public Call {
 public:
  float* scratch(Index floats) const final {
    scratch_.emplace_back(new Line[floats / 16 + 1]);
    advise_huge_pages(scratch_.back().get(), floats * sizeof(float), 4 * kHugePage);
    return scratch_.back()[0].floats;
  }

  // The caller may be one of the pool's threads, so it takes work too, and waits only for tasks
  // that a helper has already begun.
  void parallel_for(Index count, Index workers, Task task) const final {
    auto job = std::make_shared<Job>(count, task, workers);
    for (Index t = 1; t < workers; ++t) {
      if (!Standby::hand_over(job, t)) schedule([job, t] { Standby::serve(job, t); });
    }
    job->work(0);
    for (int spins = 0; job->done.load(std::memory_order_acquire) < count;) {
      // The last task is usually microseconds from its end, which is less than a yield takes.
      spins < 50'000 ? void(++spins) : std::this_thread::yield();
    }
  }

  // Runs the kernel. Returns false if memory ran out.
  bool run(const Kernel& kernel) const {
    try {
      kernel.run(*this);
    } catch (const std::bad_alloc&) {
      return false;
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // drains stores that bypass the cache
    return true;
  }

 protected:
  ~ThreadedCall() = default;
  virtual void schedule(std::function<void()> work) const = 0;

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  mutable std::vector<std::unique_ptr<Line[]>> scratch_;
};

}  // namespace jaxnets
