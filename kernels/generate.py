"""Writes csrc/ops.h from the declarations in ops/. Run it after changing one of them."""

from torch import Tensor

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.cpu.library import SOURCES
from kvrelay_kernels.low_rank import LowRankTable
from kvrelay_kernels.matrix import Matrix

C_FIELDS: dict[object, str] = {
    **dict.fromkeys((int, bool, ops.Activation, ops.Scoring, ops.Sight), "int64_t {}"),
    **dict.fromkeys((Tensor, Tensor | None), "float *{}"),
    **dict.fromkeys((ops.Norm, ops.Norm | None), "struct norm {}"),
    **dict.fromkeys((ops.Routes, ops.Routes | None), "struct routes {}"),
    float: "float {}",
    Batch: "struct batch {}",
    Matrix: "struct matrix {}",
    LowRankTable: "struct low_rank_table {}",
    ops.CacheLayer: "struct kv_layer {}",
    ops.StateLayer: "struct state_layer {}",
    tuple[ops.Norm, ops.Norm] | None: "struct norm {}[2]",
}


def header() -> str:
    lines = ["/* Written by kernels/generate.py from ops/. Do not edit. */", "#pragma once"]
    lines += ['#include "api.h"', "", "enum op_kind {"]
    lines += [*(f"    {op.name.upper()}," for op in ops.OPS), "    OP_KINDS", "};", ""]
    lines += ["#define OP_FUNCTIONS \\", ", \\\n".join(f"    run_{op.name}" for op in ops.OPS)]
    for op in ops.OPS:
        kinds = {name: kind for name, (kind, _) in op.operands.items()}
        kinds |= dict.fromkeys(op.size_names, int)
        fields = (f"    {C_FIELDS[kind].format(name)};" for name, kind in kinds.items())
        lines += ["", f"struct {op.name} {{", *fields, "};"]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    (SOURCES / "ops.h").write_text(header())
