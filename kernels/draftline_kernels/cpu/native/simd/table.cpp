// Compiled once for each instruction set, with DRAFTLINE_TABLE naming its table of kernels.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"
#include "vocabulary.h"

namespace draftline {

extern const Kernels DRAFTLINE_TABLE;
const Kernels DRAFTLINE_TABLE = {
    linear, rms_norm, gated_silu, rotate_and_store, attend, maximum, exponentials, random_bits,
};

}  // namespace draftline
