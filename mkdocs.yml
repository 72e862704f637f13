site_name: kvrelay
site_dir: build/site
use_directory_urls: false # So that the site also works when opened from disk.
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from a CDN.
  navigation_depth: 2
extra_css: [site.css]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Guide:
      - start.md
      - deploy.md
      - clients.md
      - sizing.md
      - diagnosis.md
      - contributing.md
  - APIs:
      - api.md
      - chats.md
      - tools.md
      - multimodal.md
      - grpc.md
      - agents.md
      - batch.md
  - Settings:
      - flags.md
      - values.md
  - Operations:
      - install.md
      - running.md
      - image.md
      - kubernetes.md
      - autoscaling.md
      - plan.md
      - security.md
      - tenants.md
  - Monitoring:
      - observability.md
      - metrics.md
      - runbook.md
      - failures.md
  - Models:
      - models.md
      - families.md
      - quantization.md
      - gguf.md
      - adapters.md
      - training.md
      - speculation.md
  - Hardware:
      - gpu.md
      - hosts.md
      - pools.md
  - Internals:
      - architecture.md
      - scheduling.md
      - caching.md
      - kernels.md
  - Speed:
      - performance.md
      - measurements.md
      - bench.md
