ARG TRITON_TAG=26.07-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

# The GPU kernels' launchers are compiled on first use, with gcc and Python's headers.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc python3-dev python3-venv && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/loraplex
COPY pyproject.toml constraints.txt README.md ./
COPY backend backend
COPY client client
# Without the `server` extra, since the image has a newer Triton. The constraints keep NumPy at 1.
RUN python3 -m venv venv && venv/bin/pip install --no-cache-dir --constraint constraints.txt .
# Triton's Python backend takes its packages from the first python3 on PATH.
ENV PATH=/opt/loraplex/venv/bin:$PATH

COPY model_repository model_repository
COPY examples/adapters examples/adapters
# 9000 is the gateway of `loraplex serve`, which the manifests in deploy/ run in place of CMD.
EXPOSE 8000 8001 8002 9000
CMD ["loraplex", "tritonserver", "--model-repository=model_repository"]
