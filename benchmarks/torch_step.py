"""A Llama's step on cuBLAS and SDPA, as the peer for a GPU's speed.

It has every advantage: no RoPE, KV that is not paged and not stored, and one CUDA graph.
"""

import torch
from torch.nn import functional


class TorchStep:
    def __init__(self, shape, device):
        self._shape, self._device = shape, device
        queries, keys = (heads * shape.head_dim for heads in (shape.query_heads, shape.kv_heads))
        sizes = [
            (queries + 2 * keys, shape.hidden),
            (shape.hidden, queries),
            (2 * shape.intermediate, shape.hidden),
            (shape.hidden, shape.intermediate),
        ]
        self._layers = [[self._random(*size) for size in sizes] for _ in range(shape.layers)]
        self._head = self._random(shape.vocabulary, shape.hidden)

    def prefill(self, tokens):
        shape = self._shape

        def attend(layer, qkv):
            heads = [shape.query_heads, shape.kv_heads, shape.kv_heads]
            q, k, v = qkv.view(1, tokens, -1, shape.head_dim).transpose(1, 2).split(heads, dim=1)
            last = layer == shape.layers - 1  # As in ours, only the final row goes on.
            attended = functional.scaled_dot_product_attention(
                q[:, :, -1:] if last else q, k, v, is_causal=not last, enable_gqa=True
            )
            return attended[0].transpose(0, 1).flatten(1)

        return self._replayed(tokens, attend)

    def decode(self, streams, context):
        shape = self._shape
        kv = [
            self._random(2, streams, shape.kv_heads, context, shape.head_dim) for _ in self._layers
        ]

        def attend(layer, qkv):
            """A group's heads are rows of one query, so that its KV is read once."""
            q = qkv[:, : shape.query_heads * shape.head_dim]
            q = q.unflatten(1, (shape.kv_heads, -1, shape.head_dim))
            return functional.scaled_dot_product_attention(q, *kv[layer]).flatten(1)

        return self._replayed(streams, attend)

    def _replayed(self, rows, attend):
        embedded = self._random(rows, self._shape.hidden)

        def step():
            x, width = embedded, embedded.shape[1:]
            for layer, (qkv, out, gate_up, down) in enumerate(self._layers):
                attended = attend(layer, functional.rms_norm(x, width) @ qkv.T)
                x = torch.addmm(x[-len(attended) :], attended, out.T)
                gate, up = (functional.rms_norm(x, width) @ gate_up.T).chunk(2, dim=1)
                x = torch.addmm(x, functional.silu(gate) * up, down.T)
            return (functional.rms_norm(x, width) @ self._head.T).argmax(dim=1)

        tokens = step()
        if not tokens.is_cuda:
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens = step()
        return lambda: (graph.replay(), tokens.tolist(), attend)  # The graph needs its KV alive.

    def _random(self, *size):
        tensor = torch.empty(size, dtype=torch.bfloat16, device=self._device)
        return tensor.normal_(std=size[-1] ** -0.5)
