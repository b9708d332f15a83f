# docker build --target operator -t grpojob-operator:0.1.0 .
# docker build --target worker -t grpojob-worker:0.1.0 .
ARG OPERATOR_BASE=python:3.14-slim
ARG WORKER_BASE=vllm/vllm-openai:v0.36.0

FROM ${OPERATOR_BASE} AS operator
WORKDIR /opt/grpojob
COPY requirements/operator.txt ./
# Only the `operator` extra: the package's own dependencies include torch and Ray.
RUN python3 -m pip install --no-cache-dir --requirement operator.txt
COPY . .
RUN python3 -m pip install --no-cache-dir --no-deps .
USER 1000
ENTRYPOINT ["grpojob-operator"]

FROM ${WORKER_BASE} AS worker
WORKDIR /opt/grpojob
COPY . .
# The lock omits torch, vLLM and the CUDA libraries, so the base image's builds stay.
RUN python3 -m pip install --no-cache-dir --constraint requirements/worker.txt '.[logging]'
ENV USER=grpojob HOME=/tmp
USER 1000
ENTRYPOINT ["grpojob"]
