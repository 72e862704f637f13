# A gateway, a prefill and a decode worker, and Jaeger for their traces. See docs/image.md.
name: kvrelay

x-service: &service
  image: ${KVRELAY_IMAGE:-kvrelay:0.2.0}
  pull_policy: never # The default name is not ours on any registry. `make image` builds it.
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  tmpfs: [/tmp]
  volumes: [models:/cache]
  restart: unless-stopped
  stop_grace_period: 1m # Time for running streams to finish.

x-environment: &environment
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
  # Each of these is passed on if you have set it.
  KVRELAY_MODEL:
  KVRELAY_REVISION:
  HF_TOKEN:
  HF_HUB_OFFLINE:

x-health: &health
  # Both roles and the gateway answer /ready on this port.
  test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
  interval: 5s
  start_period: 30m # The first start downloads the model.

x-worker: &worker
  <<: *service
  environment:
    <<: *environment
    KVRELAY_PORT: 8100
    KVRELAY_METRICS_PORT: 8000
    KVRELAY_WORKERS_ON_HOST: 2
    # UCX has no authentication. No worker publishes a port, so only this host reaches them.
    KVRELAY_TRUSTED_NETWORK: "true"
  shm_size: 256m
  healthcheck: *health

services:
  gateway:
    <<: *service
    command: [gateway, --workers, "prefill:8100,decode:8100", --min-workers, "2"]
    environment:
      <<: *environment
      KVRELAY_API_KEY: ${KVRELAY_API_KEY:?set it to the key that callers must send}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    healthcheck: *health
    # So that it stops first, and its streams still have their workers.
    depends_on: [prefill, decode, jaeger]

  prefill:
    <<: *worker
    command: [prefill, --worker-id, prefill]

  decode:
    <<: *worker
    command: [decode, --worker-id, decode]

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

volumes:
  models:
