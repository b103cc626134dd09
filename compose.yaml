# MODEL_REPOSITORY=/path/to/models docker compose up --scale worker=2
name: inferbus

x-inferbus: &inferbus
  build:
    context: .
    args:
      EXTRAS: ${EXTRAS:-onnx}
  init: true

x-service: &service
  restart: unless-stopped
  depends_on:
    secrets:
      condition: service_completed_successfully
  volumes:
    - secrets:/secrets:ro

services:
  secrets:
    <<: *inferbus
    user: root
    command: [make-secrets, /secrets, "nats:4222", "redis:6379"]
    network_mode: none
    volumes:
      - secrets:/secrets

  nats:
    <<: *service
    image: nats:2.10
    command: [--config, /secrets/nats.conf, --jetstream]
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:4222:4222

  # Never published: whoever can write to Redis decides what the gateways believe.
  redis:
    <<: *service
    image: redis:7.2
    command: [redis-server, /secrets/redis.conf]

  gateway:
    <<: [*inferbus, *service]
    command: [with-secrets, /secrets, inferbus, gateway]
    stop_grace_period: 40s
    # Compose stops a service before those it depends on, so the gateway drains while workers still answer.
    depends_on: [worker]
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:8000-8002:8000-8002
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
      interval: 5s
      start_period: 10m

  worker:
    <<: [*inferbus, *service]
    command: [with-secrets, /secrets, inferbus, worker, --model-repository, /models]
    stop_grace_period: 50s
    depends_on: [nats, redis]
    volumes:
      - secrets:/secrets:ro
      - ${MODEL_REPOSITORY:-./examples/models}:/models:ro

volumes:
  secrets:
