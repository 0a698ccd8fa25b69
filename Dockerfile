# docker build --target cpu  --tag ortserve:0.1.0      .
# docker build --target cuda --tag ortserve:0.1.0-cuda .
# docker build --target export --tag ortserve:0.1.0-export .   (the CPU image, which also exports)
#
# Any image with Python 3.11 or later and glibc will do as the base. CUDA comes from wheels, and the
# driver from the container runtime.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS installer
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON=/opt/ortserve UV_CONSTRAINT=/src/requirements.lock
RUN python3 -m venv /opt/uv \
 && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15 \
 && python3 -m venv --without-pip /opt/ortserve
WORKDIR /src
COPY pyproject.toml requirements.lock requirements-export.lock ./

FROM installer AS cuda-libraries
RUN /opt/uv/bin/uv pip install --requirements pyproject.toml --extra tracing --extra cuda

# On x86-64 the package asks for the GPU's ONNX Runtime, which is several times the size of the CPU's.
FROM installer AS cpu-installer
RUN printf '%s\n' onnxruntime-gpu cuda-bindings > gpu.txt \
 && grep --only-matching '^onnxruntime==[^ ]*' requirements.lock > cpu.txt

FROM cpu-installer AS cpu-libraries
RUN /opt/uv/bin/uv pip install --requirements pyproject.toml --extra tracing \
    --excludes gpu.txt --requirements cpu.txt
# The libraries' own tests, what only a compiler reads, and Arrow's RPC framework.
RUN find /opt/ortserve/lib -type d -name tests -prune -exec rm -r {} + \
 && find /opt/ortserve/lib -type f -regextype egrep -regex '.*\.(a|c|cc|cpp|h|pxd|pyi|pyx)' -delete \
 && find /opt/ortserve/lib -type f -path '*/pyarrow/*flight*' -delete

FROM cpu-installer AS export-libraries
# PyTorch only traces the model, so its build without CUDA will do. That comes from PyTorch's own
# index; left empty, this takes PyPI's build, which is several GB larger.
ARG TORCH_FROM=--torch-backend=cpu
ENV UV_CONSTRAINT=/src/requirements-export.lock
RUN /opt/uv/bin/uv pip install --requirements pyproject.toml --extra tracing --extra export \
    --excludes gpu.txt --requirements cpu.txt $TORCH_FROM

# Apart from the libraries, so that a change to the code rebuilds and uploads one small layer.
FROM installer AS program
COPY . .
RUN /opt/uv/bin/uv pip install --no-deps --prefix /program .

FROM ${BASE_IMAGE} AS runtime
# Debian packages to add. Most voices of /v1/audio/speech need espeak-ng, which is under the GPL.
ARG APT_PACKAGES=
RUN [ -z "$APT_PACKAGES" ] || { apt-get update \
 && apt-get install --yes --no-install-recommends $APT_PACKAGES && rm -r /var/lib/apt/lists/*; }
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache ortserve \
 && install --directory --owner 10001 --group 0 --mode 775 /cache
ENV PATH=/opt/ortserve/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    ORTSERVE_CACHE=/cache/ortserve \
    ORTSERVE_HOST=0.0.0.0 \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000
# With TLS, set ORTSERVE_METRICS_PORT: health is served there in plain HTTP.
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('ORTSERVE_METRICS_PORT') or os.environ.get('ORTSERVE_PORT') or 8000)); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
# No shell stands between: SIGTERM reaches the server, which drains.
ENTRYPOINT ["ortserve"]
CMD ["--help"]

FROM runtime AS cuda
# A container that was given no GPU stops and says so, rather than serve from the CPU.
ENV ORTSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-libraries /opt/ortserve /opt/ortserve
COPY --from=program /program /opt/ortserve

FROM runtime AS export
ENV ORTSERVE_DEVICE=cpu
COPY --from=export-libraries /opt/ortserve /opt/ortserve
COPY --from=program /program /opt/ortserve

FROM runtime AS cpu
ENV ORTSERVE_DEVICE=cpu
COPY --from=cpu-libraries /opt/ortserve /opt/ortserve
COPY --from=program /program /opt/ortserve
