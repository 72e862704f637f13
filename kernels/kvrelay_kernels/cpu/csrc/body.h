/* The kernels, written once. Each backend_*.c defines its vector primitives and then includes this.
 * A change to any result's bits must raise NUMERICS_VERSION in ../backend.py. */
#include "numerics.h"
#include "tile.h"

#include "codes.h"
#include "quantized_input.h"
#include "tile_quantized.h"

#ifndef PRIMITIVES_ONLY /* The benchmarks' probes need no more than the above. */
#include "tiles.h"

#include "quantized_kv.h"
#include "experts.h"
#include "norm.h"
#include "streams.h"

#include "kv.h"
#include "low_rank.h"
#include "matmul.h"
#include "rows.h"
#include "segment.h"

#include "scores.h"

#include "attention_quantized.h"

#include "attention.h"
#include "indexer.h"
#include "checksum.h"
#include "state.h"

#include "compress.h"
#include "convolve.h"
#include "scan.h"

#include "sample.h"
#include "uniforms.h"

const struct backend BACKEND = {
    .name = BACKEND_NAME,
    .run = {OP_FUNCTIONS},
    .sample = run_sample,
    .uniforms = uniforms,
    .checksum = checksum,
    .encode = encode_vectors,
    .decode = decode_vectors,
};
#endif
