FROM python:3.11-slim AS build
# The runtimes to include, with commas between: onnx, torch, tensorflow, openvino.
ARG EXTRAS=onnx
COPY . /source
RUN python -m venv /opt/inferbus && /opt/inferbus/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/inferbus /opt/inferbus
COPY deploy/make-secrets deploy/with-secrets /usr/local/bin/
RUN useradd --create-home --uid 10001 inferbus
USER 10001
# A container's loopback is of no use to anyone outside it.
ENV PATH=/opt/inferbus/bin:$PATH INFERBUS_HTTP_ADDRESS=0.0.0.0 INFERBUS_GRPC_ADDRESS=0.0.0.0
EXPOSE 8000 8001 8002
CMD ["inferbus", "serve", "--model-repository", "/models"]
