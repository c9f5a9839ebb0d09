// A thread carries a few images through all the layers of a chain, in a buffer of its own. So only
// the first layer's input and the last one's result pass through memory, and no thread waits for
// another between layers. The images that do not divide among the threads are shared by them all,
// layer by layer, as is a batch that is too small to give each thread two pieces.
//
// With the attribute "sums", the result is the sum over each image's pixels, for global pooling.
//
// Every layer is summed directly. Winograd's algorithm is chosen by the size of the batch, and
// would make the rounding depend on the number of threads.
//
// This file does no arithmetic, and is compiled only for the baseline instruction set.
//
//   x       (batch, height, width, inputs)
//   layers  int32 (layers, 21), each row a `Layer`
//   and for each layer its weight, scale and shift, as in `ops/convolution.h`
#include "convolution_chain.h"

#include <array>
#include <new>

#include "threaded_call.h"

namespace jaxnets {
namespace {

constexpr Index kCachedFloats = 1 << 16;  // for a layer's input and result together, in L2

// `_row` in `ops/convolution_chain.py` mirrors it.
struct Layer {
  int32_t windows[12];
  int32_t height, width, channels;  // of the result
  int32_t is_packed, groups, activation, takes_max;
  int32_t fewest_images;  // that are worth a pass over the weights
  float slope;

  Index floats() const { return Index(height) * width * channels; }
};

// The call of one layer after another. Each takes over the scratch space of the one before.
class LayerCall final : public Call {
 public:
  LayerCall(const Call& chain, int threads) : chain_(chain), threads_(threads) {}

  // Sets the call up for layer `number`, from `x` to `y`.
  void begin(Index number, const Array& x, const Array& y) {
    Layer& layer = static_cast<Layer*>(chain_.operands[1].data)[number];
    const Array* const own = chain_.operands + 2 + 3 * number;
    operands[0] = x, results[0] = y;
    operands[1].data = layer.windows;
    operands[2] = layer.is_packed ? Array{} : own[0];
    operands[3] = layer.is_packed ? own[0] : Array{};
    operands[4] = own[1], operands[5] = own[2];
    numbers_ = {
        double(layer.groups), double(layer.activation), double(layer.takes_max), layer.slope, 0, 0};
    used_ = 0;
  }

  double number(const char* attribute) const override {
    constexpr char kNames[] = "groups activation takes_max slope winograd transposed ";
    return Attributes{kNames, numbers_.data()}[attribute];
  }

  int threads() const override { return threads_; }

  float* scratch(Index floats) const override {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    const Index lines = floats / 16 + 1;
    if (block.count < lines) block.lines.reset(new Line[lines]), block.count = lines;
    return block.lines[0].floats;
  }

  void parallel_for(Index count, Index workers, Task task) const override {
    chain_.parallel_for(count, workers, task);
  }

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  struct Block {
    std::unique_ptr<Line[]> lines;
    Index count = 0;
  };

  const Call& chain_;
  const int threads_;
  std::array<double, 6> numbers_{};
  mutable std::vector<Block> blocks_;
  mutable size_t used_ = 0;
};

// Calls f(i, worker) for each i below `count`. `threads.h` is only for code that does arithmetic.
template <class F>
void for_each(const Call& call, Index count, const F& f) {
  const auto run = [](const void* f, Index i, Index worker) {
    (*static_cast<const F*>(f))(i, worker);
  };
  const Index workers = std::min<Index>(call.threads(), count);
  if (workers > 1) return call.parallel_for(count, workers, {run, &f});
  for (Index i = 0; i < count; ++i) f(i, 0);
}

class Chain {
 public:
  Chain(const Call& call, ChainSteps steps)
      : call_(call),
        steps_(steps),
        sums_(call.number("sums")),
        layers_(static_cast<const Layer*>(call.operands[1].data)),
        count_(call.operands[1].dims[0]) {
    const auto held = [&](Index i) { return i >= 0 && is_held(i) ? layers_[i].floats() : 0; };
    for (Index i = 0; i < count_; ++i) {
      room_ = std::max(room_, held(i - 1) + held(i));
      fewest_images_ = std::max<Index>(fewest_images_, layers_[i].fewest_images);
    }
  }

  void run() const {
    const Index images = call_.operands[0].dims[0], threads = call_.threads();
    // With one piece each, the threads would all wait for the slowest.
    const Index each = images / threads, apart = each >= 2 * fewest_images_ ? each * threads : 0;
    if (apart)
      run_apart(apart, std::max(fewest_images_, std::min(kCachedFloats / room_, each / 4)));
    if (apart == images) return;
    LayerCall shared(call_, threads);
    carry(shared, apart, images - apart, call_.scratch(buffer_floats(images - apart)));
  }

 private:
  // Gives each thread pieces of up to `most` of the first `images` images.
  void run_apart(Index images, Index most) const {
    const Index threads = call_.threads(), pieces = (images / threads + most - 1) / most * threads;
    float* const buffers = call_.scratch(threads * buffer_floats(most));
    std::vector<LayerCall> calls;
    calls.reserve(threads);
    for (Index t = 0; t < threads; ++t) calls.emplace_back(call_, 1);
    std::atomic<bool> is_out_of_memory{false};
    for_each(call_, pieces, [&](Index piece, Index worker) {
      const Index first = images * piece / pieces, end = images * (piece + 1) / pieces;
      try {
        carry(calls[worker], first, end - first, buffers + worker * buffer_floats(most));
      } catch (const std::bad_alloc&) {
        is_out_of_memory = true;
      }
    });
    if (is_out_of_memory) throw std::bad_alloc();
  }

  bool is_held(Index layer) const { return layer + 1 < count_ || sums_; }

  // Whole cache lines, with one to spare, so that a result at the end can begin on a line.
  Index buffer_floats(Index images) const { return (images * room_ + 31) / 16 * 16; }

  // Takes these images through all layers. The results go to either end of `buffer` in turn.
  void carry(LayerCall& call, Index first, Index images, float* buffer) const {
    const Array &input = call_.operands[0], &output = call_.results[0];
    Index dims[2][4] = {{}, {images, input.dims[1], input.dims[2], input.dims[3]}};
    const Index floats = input.size(1, 4);
    Array x{static_cast<float*>(input.data) + first * floats, DType::kFloat32, dims[1], 4,
            images * floats};
    for (Index i = 0; i < count_; ++i) {
      const Layer& layer = layers_[i];
      const Index elements = images * layer.floats();
      Index* const own = dims[i % 2];
      own[0] = images, own[1] = layer.height, own[2] = layer.width, own[3] = layer.channels;
      float* const data = is_held(i) ? buffer + i % 2 * (buffer_floats(images) - elements) / 16 * 16
                                     : static_cast<float*>(output.data) + first * layer.floats();
      const Array y{data, DType::kFloat32, own, 4, elements};
      call.begin(i, x, y);
      steps_.convolution(call);
      x = y;
    }
    if (!sums_) return;
    const Layer& last = layers_[count_ - 1];
    for_each(call, images, [&](Index image, Index) {
      sum_pixels(static_cast<float*>(x.data) + image * last.floats(), last,
                 static_cast<float*>(output.data) + (first + image) * last.channels);
    });
  }

  // A pairwise sum, which folds the image in half until one pixel is left.
  void sum_pixels(float* image, const Layer& layer, float* sum) const {
    for (Index pixels = Index(layer.height) * layer.width; pixels > 1; pixels -= pixels / 2) {
      steps_.add(image + (pixels - pixels / 2) * layer.channels, image,
                 pixels / 2 * layer.channels);
    }
    std::copy_n(image, layer.channels, sum);
  }

  const Call& call_;
  const ChainSteps steps_;
  const bool sums_;
  const Layer* const layers_;
  const Index count_;
  Index room_ = 1;  // the most floats of one image that are in a buffer at once
  Index fewest_images_ = 1;
};

}  // namespace

void run_convolution_chain(const Call& call, ChainSteps steps) { Chain(call, steps).run(); }

}  // namespace jaxnets
