# From the repository's root: docker build -f docker/Dockerfile -t pmtl-stage .
# PyTorch's wheels carry the CUDA libraries, and the NVIDIA Container Toolkit adds the driver, so the base needs neither.
FROM python:3.14-slim

# Debian drops a version from its archive with each security update, so pins here would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /opt/source/
COPY pmtl_lightning /opt/source/pmtl_lightning
COPY stages /opt/source/stages
COPY configs /opt/source/configs
COPY samples /opt/source/samples
# constraints.txt holds the pins.
# hadolint ignore=DL3013
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir -c /opt/source/constraints.txt "/opt/source[s3]" \
    && useradd --create-home --uid 1000 pmtl \
    && install -d -o pmtl -g pmtl /work

# Caches go to /tmp, so that the image also runs read-only and under any user id. It has no C compiler for Triton.
ENV PATH=/opt/venv/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NUMBA_CACHE_DIR=/tmp/numba \
    TORCHINDUCTOR_CACHE_DIR=/tmp/inductor \
    TORCH_DISABLE_NATIVE_JIT=1 \
    HOME=/tmp \
    TORCH_HOME=/work/torch \
    HF_HOME=/work/huggingface

USER 1000:1000
WORKDIR /work
# A container's first process ignores SIGTERM until it has a handler, and tini has one from the start.
ENTRYPOINT ["tini", "--", "pmtl-stage"]
CMD ["--help"]
