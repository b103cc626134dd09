FROM python:3.11-slim AS build
# The runtimes to include, with commas between: onnx, torch, tensorflow, openvino, or gpu. Buckets are always readable.
ARG EXTRAS=onnx
COPY . /source
RUN python -m venv /opt/inferbus && /opt/inferbus/bin/pip install --no-cache-dir "/source[cloud,tracing,${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/inferbus /opt/inferbus
# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 10001 --user-group inferbus \
    && install -d -o inferbus -g inferbus /home/inferbus/.cache /secrets /secrets/servers /secrets/gateway \
        /secrets/worker /store/nats /store/redis
USER 10001
# A container's loopback is of no use to anyone outside it.
ENV PATH=/opt/inferbus/bin:$PATH INFERBUS_HTTP_ADDRESS=0.0.0.0 INFERBUS_GRPC_ADDRESS=0.0.0.0
EXPOSE 8000 8001 8002
CMD ["inferbus", "serve", "--model-repository", "/models"]
