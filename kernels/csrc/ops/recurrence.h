// The time loops of LSTM and GRU, in float32. Python does the products with the inputs before the
// loop, and those for the weight gradients after it.
//
// Each thread takes up to 48 sequences through all their steps, so threads never wait for each
// other, and a step multiplies only the rows that are not masked. With few sequences and large
// weights, the threads split each step's product instead. The weights are packed once, and every
// other array is read or written once.
//
// If the products round, the weight and the first operand may be bfloat16.
#pragma once

#include "../activations.h"
#include "../gemm_bfloat16.h"

namespace jaxnets {
namespace {

// A step has four pre-activations ("sums") for each unit: the bias, plus the input's gates in
// order, plus the hidden state's gates at the indices `kHiddenSums`. `step` advances the state,
// whose first part is the output. `step_backward` writes the gradient of the sums, and turns the
// gradient of the new state into that of the old one, apart from the path via the hidden weights.
constexpr int kSums = 4;

struct Lstm {
  static constexpr int kGates = 4, kStates = 2, kHiddenSums[] = {0, 1, 2, 3};

  static JN_INLINE void step(const Vec* sums, Vec* state) {
    state[1] = sigmoid(sums[1]) * state[1] + sigmoid(sums[0]) * tanh(sums[2]);
    state[0] = sigmoid(sums[3]) * tanh(state[1]);
  }

  static JN_INLINE void step_backward(const Vec* sums, const Vec* old, Vec* d_state, Vec* d_sums) {
    const Vec i = sigmoid(sums[0]), f = sigmoid(sums[1]), g = tanh(sums[2]), o = sigmoid(sums[3]);
    const Vec squashed = tanh(f * old[1] + i * g);
    const Vec d_cell = d_state[1] + d_state[0] * o * (1.0f - squashed * squashed);
    d_sums[0] = d_cell * g * i * (1.0f - i);
    d_sums[1] = d_cell * old[1] * f * (1.0f - f);
    d_sums[2] = d_cell * i * (1.0f - g * g);
    d_sums[3] = d_state[0] * squashed * o * (1.0f - o);
    d_state[0] = Vec{};
    d_state[1] = d_cell * f;
  }
};

struct Gru {
  static constexpr int kGates = 3, kStates = 1, kHiddenSums[] = {0, 1, 3};

  static JN_INLINE void step(const Vec* sums, Vec* state) {
    const Vec candidate = tanh(sums[2] + sigmoid(sums[0]) * sums[3]);
    state[0] = candidate + sigmoid(sums[1]) * (state[0] - candidate);
  }

  static JN_INLINE void step_backward(const Vec* sums, const Vec* old, Vec* d_state, Vec* d_sums) {
    const Vec r = sigmoid(sums[0]), z = sigmoid(sums[1]), candidate = tanh(sums[2] + r * sums[3]);
    d_sums[2] = d_state[0] * (1.0f - z) * (1.0f - candidate * candidate);
    d_sums[3] = d_sums[2] * r;
    d_sums[0] = d_sums[3] * sums[3] * (1.0f - r);
    d_sums[1] = d_state[0] * (old[0] - candidate) * z * (1.0f - z);
    d_state[0] *= z;
  }
};

// The time loop of the forward and the backward kernel. The operands begin (sequences, carry,
// weight, mask), and the results (sequences, carry). The weight is (groups, width, gates * width);
// `vmap` makes several groups.
template <class Cell>
class Loop {
 public:
  Loop(const Call& call, bool backward, bool rounds)
      : width(call.operands[2].dims[1]),
        call_(call),
        groups_(call.operands[2].dims[0]),
        steps_(call.operands[0].dims[1]),
        rows_(call.operands[0].dims[0] / groups_),
        backward_(backward),
        rounds_(rounds),
        descending_(bool(call.number("reverse")) != backward) {
    std::memcpy(floats(call.results[1]), floats(call.operands[1]),
                call.operands[1].elements * sizeof(float));
  }

  // At each step, before(row, position, left) fills `left` for each unmasked row. Those rows are
  // multiplied by the weights, and then after(row, position, product) is called for each.
  template <class Before, class After>
  void run(const Before& before, const After& after) const {
    const Index gated = Cell::kGates * width, threads = call_.threads();
    const Index depth = backward_ ? gated : width, across = backward_ ? width : gated;
    const bool share_steps = rows_ <= kTileRows && depth * across >= kSharedWeights;
    const Index workers =
        count_workers(call_, share_steps ? 1 : rows_, rows_ * steps_ * depth * across);
    const Index pieces = ceil_div(ceil_div(rows_, workers), kMostRows) * workers;
    const Index capacity = ceil_div(rows_, pieces);
    const RoundingMatrix weights(depth, across,
                                 call_.scratch(RoundingMatrix::floats(depth, across)), rounds_);
    const RowsOf<float> lefts{call_.scratch(workers * capacity * padded(depth)), padded(depth)};
    const RowsOf<float> products{call_.scratch(workers * capacity * padded(across)),
                                 padded(across)};
    const auto* mask = static_cast<const bool*>(call_.operands[3].data);

    for (Index group = 0; group < groups_; ++group) {
      const Floats source = Floats(call_.operands[2]) + group * depth * across;
      backward_ ? weights.pack_transposed({source, depth}) : weights.pack({source, across});
      run_pieces(call_, workers, pieces, [&](Index worker, Index piece) {
        const RowsOf<float> left = lefts.from(worker * capacity),
                            product = products.from(worker * capacity);
        const Index first = group * rows_ + rows_ * piece / pieces;
        const Index last = group * rows_ + rows_ * (piece + 1) / pieces;
        for (Index step = 0; step < steps_; ++step) {
          const Index t = descending_ ? steps_ - 1 - step : step;
          Index live[kMostRows], count = 0;
          for (Index row = first; row < last; ++row) {
            if (mask[row * steps_ + t]) {
              before(row, row * steps_ + t, left[count]);
              live[count++] = row;
            } else {
              clear(row * steps_ + t);
            }
          }
          if (count) multiply(weights, left, count, product, share_steps ? threads : 1);
          for (Index i = 0; i < count; ++i) after(live[i], live[i] * steps_ + t, product[i]);
        }
      });
    }
  }

  float* carry(Index row) const { return floats(call_.results[1]) + row * Cell::kStates * width; }
  Index group(Index row) const { return row / rows_; }

  const Index width;

 private:
  static constexpr Index kMostRows = 48;
  static constexpr Index kSharedWeights = 1 << 18;  // more than one core's cache holds

  // At a masked position, every result but the carry is zeros.
  void clear(Index position) const {
    for (int i = 0; call_.results[i].data; i += i ? 1 : 2) {
      const Array& result = call_.results[i];
      const Index size = result.dims[result.rank - 1];
      std::memset(floats(result) + position * size, 0, size * sizeof(float));
    }
  }

  void multiply(const RoundingMatrix& weights, RowsOf<const float> left, Index rows,
                RowsOf<float> product, Index threads) const {
    const Index run = kMostVectors * kLanes, runs = ceil_div(weights.width, run);
    const Index parts = lesser(threads, runs), span = ceil_div(runs, parts) * run;
    run_pieces(call_, parts, parts, [&](Index, Index i) {
      weights.multiply(left, rows, product, i * span,
                       lesser(weights.whole_width(), (i + 1) * span));
    });
  }

  const Call& call_;
  const Index groups_, steps_, rows_;
  const bool backward_, rounds_, descending_;
};

// (projected, carry, weight, mask, bias) -> outputs, carry, and if asked for, each step's sums and
// each part of the state before it.
template <class Cell>
void recur(const Call& call, bool rounds) {
  const Loop<Cell> loop(call, false, rounds);
  const Index n = loop.width;
  float *outputs = floats(call.results[0]), *saved_sums = floats(call.results[2]);
  loop.run(
      [&](Index row, Index position, float* left) {
        copy(loop.carry(row), left, n);
        for (int s = 0; saved_sums && s < Cell::kStates; ++s) {
          copy(loop.carry(row) + s * n, floats(call.results[3 + s]) + position * n, n);
        }
      },
      [&](Index row, Index position, const float* hidden) {
        const Floats projected = Floats(call.operands[0]) + position * Cell::kGates * n;
        const float* bias = floats(call.operands[4]) + loop.group(row) * kSums * n;
        float *carry = loop.carry(row), *output = outputs + position * n;
        float* saved = saved_sums ? saved_sums + position * kSums * n : nullptr;
        for_vectors(n, [=](auto at) JN_LAMBDA {
          Vec sums[kSums], state[Cell::kStates];
          repeat<kSums>([&](int i) JN_LAMBDA { sums[i] = at(bias + i * n); });
          repeat<Cell::kGates>([&](int g) JN_LAMBDA {
            sums[g] += at(projected + g * n);
            sums[Cell::kHiddenSums[g]] += at(hidden + g * n);
          });
          if (saved) repeat<kSums>([&](int i) JN_LAMBDA { at.set(saved + i * n, sums[i]); });
          repeat<Cell::kStates>([&](int s) JN_LAMBDA { state[s] = at(carry + s * n); });
          Cell::step(sums, state);
          repeat<Cell::kStates>([&](int s) JN_LAMBDA { at.set(carry + s * n, state[s]); });
          at.set(output, state[0]);
        });
      });
}

// (the gradients of the outputs and of the last carry, weight, mask, what `recur` saved) -> the
// gradients of `projected`, of the first carry and, for a GRU, of the hidden product.
template <class Cell>
void recur_backward(const Call& call, bool rounds) {
  const Loop<Cell> loop(call, true, rounds);
  const Index n = loop.width;
  float *d_projected = floats(call.results[0]), *d_hidden = floats(call.results[2]);
  loop.run(
      [&](Index row, Index position, float* left) {
        const Floats d_output = Floats(call.operands[0]) + position * n;
        const float* saved = floats(call.operands[4]) + position * kSums * n;
        const float* states[Cell::kStates];
        for (int s = 0; s < Cell::kStates; ++s) {
          states[s] = floats(call.operands[5 + s]) + position * n;
        }
        float *carry = loop.carry(row), *result = d_projected + position * Cell::kGates * n;
        for_vectors(n, [=](auto at) JN_LAMBDA {
          Vec sums[kSums], d_sums[kSums], old[Cell::kStates], d_state[Cell::kStates];
          repeat<kSums>([&](int i) JN_LAMBDA { sums[i] = at(saved + i * n); });
          repeat<Cell::kStates>([&](int s) JN_LAMBDA {
            old[s] = at(states[s]);
            d_state[s] = at(carry + s * n);
          });
          d_state[0] += at(d_output);
          Cell::step_backward(sums, old, d_state, d_sums);
          repeat<Cell::kStates>([&](int s) JN_LAMBDA { at.set(carry + s * n, d_state[s]); });
          repeat<Cell::kGates>([&](int g) JN_LAMBDA {
            at.set(result + g * n, d_sums[g]);
            at.set(left + g * n, d_sums[Cell::kHiddenSums[g]]);
          });
        });
        if (d_hidden) copy(left, d_hidden + position * Cell::kGates * n, Cell::kGates * n);
      },
      [&](Index row, Index, const float* product) { add(product, loop.carry(row), n); });
}

}  // namespace
}  // namespace jaxnets
