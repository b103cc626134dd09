# MODEL_REPOSITORY=/path/to/models docker compose up --scale worker=2
# docs/deploying.md has the profiles and the other variables.
name: inferbus

x-confined: &confined
  user: "10001:10001"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-inferbus: &inferbus
  <<: *confined
  build:
    context: .
    args:
      EXTRAS: ${EXTRAS:-onnx}
  init: true

x-after-setup: &after-setup
  setup:
    condition: service_completed_successfully

x-after-brokers: &after-brokers
  nats:
    condition: service_healthy
  redis:
    condition: service_healthy

x-probe: &probe
  test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8003/v2/health/ready')"]
  interval: 5s
  start_period: 10m

x-worker: &worker
  <<: *inferbus
  command: [inferbus, worker, --model-repository, /models, --health-port, "8003"]
  environment:
    INFERBUS_NATS: nats://worker@nats:4222
    INFERBUS_NATS_PASSWORD_FILE: /secrets/worker/nats.password
    INFERBUS_REDIS: redis://redis:6379
    INFERBUS_REDIS_PASSWORD_FILE: /secrets/worker/redis.password
    INFERBUS_MODEL_CONTROL_MODE: ${MODEL_CONTROL_MODE:-none}
  volumes:
    - worker-secrets:/secrets/worker:ro
    - worker-cache:/home/inferbus/.cache
    - ${MODEL_REPOSITORY:-./examples/models}:/models:ro
  depends_on: *after-brokers
  healthcheck: *probe
  stop_grace_period: 50s

x-nats-choices: &nats-choices
  INFERBUS_PRODUCER: ${PRODUCERS:-}
  INFERBUS_ENCRYPT_AT_REST: ${ENCRYPT_AT_REST:-false}
  INFERBUS_SYNC_EACH_WRITE: ${SYNC_EACH_WRITE:-true}

services:
  # Makes the passwords once, and the brokers' configuration at each start. Every other service sees only its own.
  setup:
    <<: *inferbus
    command: [inferbus, brokers, /secrets, --store-dir, /store/nats]
    environment: *nats-choices
    volumes:
      - secrets:/secrets
      - server-secrets:/secrets/servers
      - gateway-secrets:/secrets/gateway
      - worker-secrets:/secrets/worker
      - nats-data:/store/nats
      - redis-data:/store/redis # only to give the volume its owner
    network_mode: none
    restart: "no"

  nats:
    <<: *confined
    image: nats:2.10-alpine
    command: [nats-server, --config, /secrets/servers/nats.conf]
    labels: *nats-choices # so that changing one restarts it
    volumes:
      - server-secrets:/secrets/servers:ro
      - nats-data:/store/nats
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:4222:4222
    depends_on: *after-setup
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "4222"]
      interval: 2s
      start_period: 5m

  # Never published: whoever can write to Redis runs code on every worker.
  redis:
    <<: *confined
    image: redis:7.2-alpine
    command: [redis-server, /secrets/servers/redis.conf, --dir, /store/redis, --appendonly, "yes"]
    volumes:
      - server-secrets:/secrets/servers:ro
      - redis-data:/store/redis
    depends_on: *after-setup
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/servers/redis.password) redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      start_period: 5m

  gateway:
    <<: *inferbus
    command: [inferbus, gateway, --health-port, "8003"]
    environment:
      INFERBUS_NATS: nats://gateway@nats:4222
      INFERBUS_NATS_PASSWORD_FILE: /secrets/gateway/nats.password
      INFERBUS_REDIS: redis://redis:6379
      INFERBUS_REDIS_PASSWORD_FILE: /secrets/gateway/redis.password
      # From the first key on, one is demanded without this too.
      INFERBUS_REQUIRE_KEYS: ${REQUIRE_KEYS:-false}
    volumes:
      - gateway-secrets:/secrets/gateway:ro
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:8000-8001:8000-8001
      - ${METRICS_ADDRESS:-127.0.0.1}:8002:8002 # they need no key, and name every tenant and model
    # Compose stops a service before those it depends on, so the gateway drains while workers still answer.
    depends_on:
      <<: *after-brokers
      worker:
        condition: service_started
      gpu-worker:
        condition: service_started
        required: false
    healthcheck: *probe
    stop_grace_period: 40s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        EXTRAS: ${GPU_EXTRAS:-gpu}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  # docker compose run --rm operator inferbus COMMAND
  operator:
    <<: *inferbus
    profiles: [tools]
    command: [inferbus, status]
    environment:
      INFERBUS_NATS: nats://operator@nats:4222
      INFERBUS_NATS_PASSWORD_FILE: /secrets/operator/nats.password
      INFERBUS_REDIS: redis://redis:6379
      INFERBUS_REDIS_PASSWORD_FILE: /secrets/operator/redis.password
      INFERBUS_URL: gateway:8000
    volumes:
      - secrets:/secrets:ro
    depends_on: *after-brokers
    restart: "no"

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    user: nobody
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus-data:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 1m

  # It has no users, so it is only ever published on loopback.
  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    user: "472"
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/monitoring/grafana-data-source.yml:/etc/grafana/provisioning/datasources/inferbus.yml:ro
      - ./deploy/monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/inferbus.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/inferbus.json:ro
      - grafana-data:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on:
      prometheus:
        condition: service_healthy
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 1m

volumes:
  secrets:
  server-secrets:
  gateway-secrets:
  worker-secrets:
  worker-cache:
  nats-data:
  redis-data:
  prometheus-data:
  grafana-data:
