# From the repository's root: docker build -f deploy/docker/Dockerfile -t tokamak .
# The only CUDA library in the image is NCCL: the runtime is linked in, and the driver (580 or later) is the host's.

FROM nvidia/cuda:13.0.1-devel-ubuntu22.04 AS cuda

FROM gcc:16-trixie AS build
ARG CUDA=1
WORKDIR /src
COPY scripts/deps.sh scripts/
RUN scripts/deps.sh build deb
COPY . .
RUN --mount=type=bind,from=cuda,source=/usr/local/cuda-13.0,target=/usr/local/cuda \
    make deb CUDA="$CUDA"
RUN --mount=type=bind,from=cuda,source=/usr,target=/cuda-usr \
    mkdir -p build/nccl \
    && if [ "$CUDA" = 1 ]; then \
        install -Dm644 /cuda-usr/lib/*-linux-gnu/libnccl.so.2 build/nccl/lib/libnccl.so.2 \
        && install -Dm644 /cuda-usr/share/doc/libnccl2/copyright build/nccl/share/doc/libnccl2/copyright; \
    fi

FROM debian:13-slim
RUN --mount=type=bind,from=build,source=/src/build,target=/packages \
    apt-get update \
    && apt-get install -y --no-install-recommends /packages/tokamak_*.deb curl \
    && rm -rf /var/lib/apt/lists/* \
    && cp -r /packages/nccl/. /usr/local \
    && ldconfig \
    && useradd --uid 10001 --no-create-home --home-dir /models --shell /usr/sbin/nologin tokamak \
    && install -d -o tokamak -g tokamak /models
USER 10001:10001
# GKE mounts the driver in /usr/local/nvidia and does not run ldconfig.
ENV HF_HOME=/models \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TOKAMAK_HOST=0.0.0.0 \
    TOKAMAK_PORT=8000 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /models
EXPOSE 8000
# The long start allows for a download. To move the port, set TOKAMAK_PORT, which this check follows.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h \
    CMD curl -fsS --noproxy '*' "http://127.0.0.1:$TOKAMAK_PORT/health"
ENTRYPOINT ["tokamak"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct"]
