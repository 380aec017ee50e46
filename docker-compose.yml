# docs/deployment.md says how to make the three secrets and submit a job.
name: refab

x-bus: &bus
  REFAB_NATS_URL: nats://${REFAB_NATS_TOKEN:?make one with openssl rand -hex 24}@nats:4222

x-database: &database
  REFAB_DATABASE_URL: postgresql+asyncpg://refab:${REFAB_POSTGRES_PASSWORD:?make one with openssl rand -hex 24}@postgres:5432/refab_{service}

x-logging: &logging
  driver: local
  options: {max-size: 16m, max-file: "32"}

x-service: &service
  logging: *logging
  build: .
  init: true
  restart: unless-stopped
  environment:
    <<: [*bus, *database]
  networks: [bus, database]
  depends_on:
    nats: {condition: service_healthy}
    postgres: {condition: service_healthy}

services:
  nats:
    image: nats:2.10-alpine
    logging: *logging
    restart: unless-stopped
    environment:
      # The server parses the variable as a value of its config file, where text needs quotes.
      NATS_TOKEN: '"${REFAB_NATS_TOKEN:?make one with openssl rand -hex 24}"'
    command: [--config, /etc/nats/refab.conf]
    volumes:
      - ./deploy/nats.conf:/etc/nats/refab.conf:ro
      - nats:/data
    networks: [bus]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      retries: 12

  postgres:
    image: postgres:17-alpine
    logging: *logging
    restart: unless-stopped
    environment:
      POSTGRES_USER: refab
      POSTGRES_PASSWORD: ${REFAB_POSTGRES_PASSWORD:?make one with openssl rand -hex 24}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, refab]
      interval: 5s
      retries: 12

  scheduler:
    <<: *service
    command: [serve, scheduler]
    environment:
      <<: [*bus, *database]
      OPENBLAS_NUM_THREADS: "1"

  inventory:
    <<: *service
    command: [serve, inventory]

  accelerator:
    <<: *service
    command: [serve, accelerator]

  monitor:
    <<: *service
    command: [serve, monitor]
    volumes: ["monitor:/var/lib/refab"]

  # It reads the files of workflows' nodes, so mount the folders that people submit DAGs from, at the same paths.
  workflow:
    <<: *service
    command: [serve, workflow]

  # Pools run their site's commands in this container; see docs/pools.md.
  provisioner:
    <<: *service
    command: [serve, provisioner]
    environment:
      <<: [*bus, *database]
      REFAB_JOIN_URLS: http://gateway:8400
    volumes: ["provisioner:/var/lib/refab"]

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: [*bus, *database]
      REFAB_TOKEN: ${REFAB_TOKEN:?make one with openssl rand -hex 24}
      REFAB_USER: ${REFAB_USER:-admin}
      REFAB_BUS_ADDRESSES: ${REFAB_BUS_ADDRESSES:-nats:4222}
      REFAB_GATEWAY_HOST: 0.0.0.0
      REFAB_GATEWAY_PORT: "8400"
      REFAB_URL: http://127.0.0.1:8400 # For `docker compose exec gateway refab ...`.
    ports: ["127.0.0.1:${REFAB_GATEWAY_PORT:-8400}:8400"]
    volumes: ["gateway:/var/lib/refab"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8400/healthz')"]
      interval: 10s
      retries: 6

  worker:
    <<: *service
    command: [worker, --cluster, /etc/refab/cluster.yaml, --node, n1]
    # Jobs run in this container, so it gets no way to the database.
    environment: *bus
    networks: [bus]
    volumes:
      - ./deploy/cluster.yaml:/etc/refab/cluster.yaml:ro
      - worker:/var/lib/refab
    # Compose stops it before these, which it needs in order to hand in its results.
    depends_on: [scheduler, inventory, accelerator, monitor]
    stop_grace_period: 30s

networks:
  bus:
  database:
    internal: true

volumes:
  nats:
  postgres:
  monitor:
  provisioner:
  gateway:
  worker:
