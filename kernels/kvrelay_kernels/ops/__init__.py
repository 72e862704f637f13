"""The op interface. A model is a list of these ops, recorded once and replayed for every step.

Each op is declared once, in the module for its kind. Its shape checks, its C struct (see
kernels/generate.py) and the replay tables follow, and each backend implements it as `run_<name>`.
`Batch.take` checks the indices of each step, so a backend may trust both shapes and indices.
"""

# The order of these imports numbers the ops in ops.h.
# ruff: noqa: F403, I001
from kvrelay_kernels.ops.operands import *
from kvrelay_kernels.ops.compute import *
from kvrelay_kernels.ops.dense import *
from kvrelay_kernels.ops.experts import *
from kvrelay_kernels.ops.streams import *
from kvrelay_kernels.ops.vocabulary import *
from kvrelay_kernels.ops.attention import *
from kvrelay_kernels.ops.recurrent import *
from kvrelay_kernels.ops.interface import *
