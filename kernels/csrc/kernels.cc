// This file is compiled once per instruction set, which JAXNETS_ISA names. Everything but the table
// has internal linkage, and no standard-library template emits code, so the linker cannot mix the
// copies. An instruction set that only adds a dot product, of bytes or of bfloat16, gets only the
// kernels that use it.
#include "ops/dense.h"
#ifndef JAXNETS_INT8_ONLY
#include "ops/attention.h"
#include "ops/cached_attention.h"
#include "ops/convolution.h"
#include "ops/dense_stack.h"
#include "ops/linear_cross_entropy.h"
#include "ops/recurrence.h"
#include "ops/weight_gradient.h"
#ifndef JAXNETS_BFLOAT16_ONLY
#include "ops/bag.h"
#include "ops/batch_norm.h"
#include "ops/cross_entropy.h"
#include "ops/gelu.h"
#include "ops/layer_norm.h"
#include "ops/pack.h"
#include "ops/pooling.h"
#include "ops/quantize.h"
#include "ops/reductions.h"
#include "ops/rotary.h"
#include "ops/softmax.h"
#endif
#endif

// A kernel with products takes a second argument: whether they round their operands to bfloat16.
// It is listed as "name_bfloat16" with that set, and as "name" without.
#define JN_FORM(name, rounds, ...)                            \
  {                                                           \
    name, [](const Call& call) { __VA_ARGS__(call, rounds); } \
  }
#ifdef JAXNETS_BFLOAT16_ONLY
#define JN_PRODUCTS(name, ...) JN_FORM(name "_bfloat16", true, __VA_ARGS__)
#else
#define JN_PRODUCTS(name, ...) \
  JN_FORM(name, false, __VA_ARGS__), JN_FORM(name "_bfloat16", true, __VA_ARGS__)
#endif

namespace jaxnets::JAXNETS_ISA {

// It is a constant, so that no code for an instruction set runs when the library is loaded.
extern constexpr Kernel kKernels[] = {
#ifndef JAXNETS_BFLOAT16_ONLY
    {"dense_int8", dense_int8},
#endif
#ifndef JAXNETS_INT8_ONLY
    JN_PRODUCTS("dense", dense),
    JN_PRODUCTS("dense_stack", dense_stack),
    JN_PRODUCTS("weight_gradient", weight_gradient),
    JN_PRODUCTS("linear_cross_entropy", linear_cross_entropy),
    JN_PRODUCTS("attention", ruled_attention),
    JN_PRODUCTS("attention_backward", attention_backward<RuledHead>),
    JN_PRODUCTS("explicit_attention", attention<ExplicitHead>),
    JN_PRODUCTS("explicit_attention_backward", attention_backward<ExplicitHead>),
    JN_PRODUCTS("cached_attention", cached_attention),
    JN_PRODUCTS("convolution", convolution),
    JN_PRODUCTS("convolution_chain", convolution_chain),
    JN_PRODUCTS("convolution_weight_gradient", convolution_weight_gradient),
    JN_PRODUCTS("lstm", recur<Lstm>),
    JN_PRODUCTS("lstm_backward", recur_backward<Lstm>),
    JN_PRODUCTS("gru", recur<Gru>),
    JN_PRODUCTS("gru_backward", recur_backward<Gru>),
#ifndef JAXNETS_BFLOAT16_ONLY
    {"softmax", softmax},
    {"softmax_backward", softmax_backward},
    {"log_softmax", log_softmax},
    {"log_softmax_backward", log_softmax_backward},
    {"cross_entropy", cross_entropy},
    {"cross_entropy_backward", cross_entropy_backward},
    {"sum", reduce<Sum>},
    {"max", reduce<Max>},
    {"logsumexp", logsumexp},
    {"layer_norm", layer_norm},
    {"layer_norm_backward", layer_norm_backward},
    {"rotate", rotate},
    {"gelu", gelu},
    {"gelu_backward", gelu_backward},
    {"pack", pack},
    {"quantize_columns", quantize_columns},
    {"quantize_rows", quantize_rows},
    {"column_moments", column_moments},
    {"pool", pool},
    {"pool_backward", pool_backward},
    {"batch_norm", batch_norm},
    {"batch_norm_backward", batch_norm_backward},
    {"bag_step", bag_step},
#endif
#endif
    {nullptr, nullptr},
};

}  // namespace jaxnets::JAXNETS_ISA
