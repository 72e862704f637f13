# An 8B Llama in bf16 on one H100. These are round figures from docs/sizing.md, not a measurement.
version: 1
kinds:
  h100:
    price: 2.5
    step_seconds:
      stream_step: 0.0055
      prompt_step: 0.004
      prompt_token: 2.4e-5
      prompt_context: 1.5e-9
      stream: 2.0e-5
      stream_context: 4.5e-8
    kv_blocks: 27000
    block_bytes: 2097152
    max_model_len: 131072
    max_num_seqs: 256
    chunk_tokens: 2048
    link_bytes_per_second: 1.0e+10
    values:
      resources: {limits: {nvidia.com/gpu: 1}}
