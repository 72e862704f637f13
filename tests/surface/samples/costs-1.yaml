version: 1
kinds:
  small:
    hardware: 4 x some core
    price: 1.0
    devices: 4
    step_seconds:
      stream_step: 0.02
      prompt_step: 0.01
      prompt_token: 0.001
      prompt_context: 1.0e-07
      stream: 0.002
      stream_context: 1.0e-06
    kv_blocks: 2048
    block_size: 16
    block_bytes: 65536
    windows:
    - 0
    state_blocks: 0
    max_model_len: 4096
    max_num_seqs: 64
    chunk_tokens: 512
    link_bytes_per_second: 1000000000.0
    values:
      resources:
        limits:
          cpu: 4
