// This file is compiled once per instruction set, which JAXNETS_ISA names. Everything but the table
// has internal linkage, and no standard-library template emits code, so the linker cannot mix the
// copies. An instruction set that only adds a dot product of bytes gets only `dense_int8`.
#include "ops/dense.h"
#ifndef JAXNETS_INT8_ONLY
#include "ops/attention.h"
#include "ops/bag.h"
#include "ops/batch_norm.h"
#include "ops/cached_attention.h"
#include "ops/convolution.h"
#include "ops/cross_entropy.h"
#include "ops/dense_stack.h"
#include "ops/gelu.h"
#include "ops/layer_norm.h"
#include "ops/linear_cross_entropy.h"
#include "ops/pack.h"
#include "ops/pooling.h"
#include "ops/quantize.h"
#include "ops/recurrence.h"
#include "ops/reductions.h"
#include "ops/rotary.h"
#include "ops/softmax.h"
#include "ops/weight_gradient.h"
#endif

namespace jaxnets::JAXNETS_ISA {

extern const Kernel kKernels[] = {
    {"dense_int8", dense_int8},
#ifndef JAXNETS_INT8_ONLY
    {"softmax", softmax},
    {"softmax_backward", softmax_backward},
    {"log_softmax", log_softmax},
    {"log_softmax_backward", log_softmax_backward},
    {"cross_entropy", cross_entropy},
    {"cross_entropy_backward", cross_entropy_backward},
    {"linear_cross_entropy", linear_cross_entropy},
    {"sum", reduce<Sum>},
    {"max", reduce<Max>},
    {"logsumexp", logsumexp},
    {"layer_norm", layer_norm},
    {"layer_norm_backward", layer_norm_backward},
    {"attention", attention<RuledHead>},
    {"attention_backward", attention_backward<RuledHead>},
    {"explicit_attention", attention<ExplicitHead>},
    {"explicit_attention_backward", attention_backward<ExplicitHead>},
    {"cached_attention", cached_attention},
    {"rotate", rotate},
    {"gelu", gelu},
    {"gelu_backward", gelu_backward},
    {"pack", pack},
    {"quantize_columns", quantize_columns},
    {"quantize_rows", quantize_rows},
    {"column_moments", column_moments},
    {"dense", dense},
    {"dense_stack", dense_stack},
    {"weight_gradient", weight_gradient},
    {"convolution", convolution},
    {"convolution_chain", convolution_chain},
    {"convolution_weight_gradient", convolution_weight_gradient},
    {"pool", pool},
    {"pool_backward", pool_backward},
    {"batch_norm", batch_norm},
    {"batch_norm_backward", batch_norm_backward},
    {"bag_step", bag_step},
    {"lstm", recur<Lstm>},
    {"lstm_backward", recur_backward<Lstm>},
    {"gru", recur<Gru>},
    {"gru_backward", recur_backward<Gru>},
#endif
    {nullptr, nullptr},
};

}  // namespace jaxnets::JAXNETS_ISA
