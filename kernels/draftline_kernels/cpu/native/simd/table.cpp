// Compiled once for each instruction set, with DRAFTLINE_TABLE naming its table of kernels.
#include "attention.h"
#include "fp8_linear.h"
#include "integer_linear.h"
#include "linear.h"
#include "quantize.h"
#include "rowwise.h"
#include "vocabulary.h"

namespace draftline {

extern const Kernels DRAFTLINE_TABLE;
const Kernels DRAFTLINE_TABLE = {
    linear,     integer_linear,   fp8_linear, rms_norm, layer_norm, rms_norm_heads, gelu,
    gated_silu, rotate_and_store, attend,     quantize, maximum,    exponentials,   random_bits,
};

}  // namespace draftline
