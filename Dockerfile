# The GPU service. CUDA, cuDNN and TensorRT come as wheels; the host needs only NVIDIA's driver
# and container toolkit.
FROM python:3.14-slim

# Triton compiles a launcher at run time, for `--backend torch`.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
# EXTRAS=cuda,serve leaves out TensorRT, whose libraries come from NVIDIA's own index.
ARG EXTRAS=gpu,serve
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src

RUN useradd --create-home hfi && install -d -o hfi /artifacts
USER hfi
ENV HFI_ARTIFACTS=/artifacts
VOLUME /artifacts
EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
# `--device cuda` makes a container without its GPU fail, where `auto` would pick the CPU.
ENTRYPOINT ["hfi", "serve", "--host", "0.0.0.0", "--device", "cuda"]
