// Compiled once for each instruction set, with DRAFTLINE_TABLE naming its table of kernels.
#include "attention.h"
#include "delta_rule.h"
#include "fp8_linear.h"
#include "integer_linear.h"
#include "linear.h"
#include "quantize.h"
#include "rowwise.h"
#include "vocabulary.h"

namespace draftline {

extern const Kernels DRAFTLINE_TABLE;
const Kernels DRAFTLINE_TABLE = {
    .linear = linear,
    .integer_linear = integer_linear,
    .fp8_linear = fp8_linear,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rms_norm_heads = rms_norm_heads,
    .gelu = gelu,
    .gated = gated,
    .sigmoid_gate = sigmoid_gate,
    .softcap = softcap,
    .rotate_and_store = rotate_and_store,
    .attend = attend,
    .delta_rule = delta_rule,
    .quantize = quantize,
    .update_state = update_state,
    .maximum = maximum,
    .exponentials = exponentials,
    .random_bits = random_bits,
};

}  // namespace draftline
