ARG TRITON_TAG=26.07-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}

RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/loraplex
COPY pyproject.toml constraints.txt README.md ./
COPY backend backend
COPY client client
RUN python3 -m venv venv && venv/bin/pip install --no-cache-dir --constraint constraints.txt .
# Triton's Python backend takes its packages from the first python3 on PATH.
ENV PATH=/opt/loraplex/venv/bin:$PATH

COPY model_repository model_repository
COPY examples/adapters examples/adapters
EXPOSE 8000 8001 8002
CMD ["loraplex", "tritonserver", "--model-repository=model_repository"]
