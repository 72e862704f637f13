# A gateway, a prefill and a decode worker, and Jaeger for their traces. See docs/image.md.
name: kvrelay

services:
  # One container, so that the workers listen only on its loopback. They take no key, and on Linux
  # every local user can reach the Compose network. Containers that share a network namespace
  # would lose it when its owner restarts.
  server:
    image: ${KVRELAY_IMAGE:-kvrelay:0.2.0}
    pull_policy: never # The default name is not ours on any registry. `make image` builds it.
    command: [up]
    environment:
      KVRELAY_API_KEY: ${KVRELAY_API_KEY:?set it to the key that callers must send}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
      # Each of these is passed on if you have set it.
      KVRELAY_MODEL:
      KVRELAY_REVISION:
      HF_TOKEN:
      HF_HUB_OFFLINE:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    tmpfs: [/tmp]
    shm_size: 512m
    volumes: [models:/cache]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 5s
      start_period: 30m # The first start downloads the model.
    restart: unless-stopped
    stop_grace_period: 1m # Time for running streams to finish.
    depends_on: [jaeger] # So that it stops first, and its last spans arrive.

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

volumes:
  models:
