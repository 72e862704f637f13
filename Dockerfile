# `make image` builds this. It needs BuildKit, Podman or Buildah. See docs/image.md.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
# Only /tmp and /cache are written to, so the rest can be mounted read-only.
ENV HOME=/tmp HF_HOME=/cache KVRELAY_NO_REFERENCE_KERNELS=true
# That is beyond loopback, so a service starts only if it is protected or has --trusted-network.
ENV KVRELAY_HOST=0.0.0.0
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp kvrelay \
    && install -d -o kvrelay -g kvrelay /cache
# rdma-core, with its providers for every kind of RDMA card.
# Debian keeps only a package's latest version, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
COPY helm/image/use-system-rdma.sh /etc/kvrelay/
EXPOSE 8000 50051
ENTRYPOINT ["kvrelay"]
CMD ["up"]

FROM base AS compiler
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
COPY . /src
# The C kernels are optional to pip, so a failed compile would pass unnoticed.
RUN pip wheel --no-deps --wheel-dir /wheels /src \
    && python -m zipfile --extract /wheels/kvrelay-*.whl /unpacked \
    && ls /unpacked/kvrelay_kernels/cpu/_library*.so

# The wheel alone, for --output.
FROM scratch AS dist
COPY --from=wheel /wheels /

# PyTorch's default build has CUDA and Triton, which needs a compiler and a cache at run time.
FROM compiler AS cuda
ENV TRITON_CACHE_DIR=/tmp/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY constraints.txt /etc/kvrelay/
# pip prefers a CPU build wherever its settings offer one.
RUN pip install --constraint /etc/kvrelay/constraints.txt torch \
    && python -c "import torch; assert torch.version.cuda, f'torch {torch.__version__} has no CUDA'"
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --constraint /etc/kvrelay/constraints.txt /wheels/kvrelay-*.whl \
    && sh /etc/kvrelay/use-system-rdma.sh
USER 10001:10001

FROM base AS cpu
# An index of PyTorch's CPU builds. The default build brings several GB of CUDA libraries.
# If it is empty or cannot be reached, torch comes from the index that pip is configured with.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
COPY constraints.txt /etc/kvrelay/
RUN pip install --constraint /etc/kvrelay/constraints.txt --no-deps --retries 0 --timeout 10 \
    ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    || echo "Found no CPU build of torch, so pip takes its default one, of several GB."
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --constraint /etc/kvrelay/constraints.txt /wheels/kvrelay-*.whl \
    && sh /etc/kvrelay/use-system-rdma.sh
USER 10001:10001
