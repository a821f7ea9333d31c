# The production service on one machine. Make its secrets once, then start it:
#
#   (umask 077; for name in POSTGRES_PASSWORD REDIS_PASSWORD COREPAIR_ADMIN_TOKEN; do
#     echo "$name=$(openssl rand -hex 24)"; done > .env)
#   docker compose up --build --wait
#
# Further COREPAIR_* settings go in corepair.env. See docs/deployment.md.
name: corepair

x-settings: &settings
  COREPAIR_DATABASE: postgresql://corepair:${POSTGRES_PASSWORD:?see the top of docker-compose.yml}@postgres:5432/corepair
  COREPAIR_BROKER: redis://:${REDIS_PASSWORD:?see the top of docker-compose.yml}@redis:6379/0
  COREPAIR_MIGRATE: "false"
  COREPAIR_EMBEDDED_SCHEDULER: "false"

x-corepair: &corepair
  build: .
  environment: *settings
  env_file:
    - {path: corepair.env, required: false}
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-alive: &alive
  test: [CMD-SHELL, find /tmp/alive -mmin -1 | grep -q .]
  interval: 10s
  start_period: 60s

services:
  api:
    <<: *corepair
    command: [serve]
    environment:
      <<: *settings
      COREPAIR_ADMIN_TOKEN: ${COREPAIR_ADMIN_TOKEN:?see the top of docker-compose.yml}
    # Plain HTTP, so for this machine alone: put a proxy with TLS before it.
    ports: ["${COREPAIR_PUBLISH:-127.0.0.1:8000}:8000"]
    stop_grace_period: 20s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')
      interval: 10s
      timeout: 5s
      start_period: 120s

  worker:
    <<: *corepair
    command: [worker, --alive-file, /tmp/alive]
    stop_grace_period: 2m
    healthcheck: *alive

  scheduler:
    <<: *corepair
    command: [worker, --periodic, --alive-file, /tmp/alive]
    healthcheck: *alive

  migrate:
    <<: *corepair
    command: [database, migrate]
    depends_on:
      postgres: {condition: service_healthy}
    restart: "no"

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: corepair
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see the top of docker-compose.yml}
      POSTGRES_DB: corepair
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      # Over TCP, because the server that first sets the database up listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, corepair]
      interval: 2s
      start_period: 60s

  redis:
    image: redis:7
    # It keeps nothing on disk, since every job is a row in PostgreSQL.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?see the top of docker-compose.yml}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?see the top of docker-compose.yml}
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 2s
      start_period: 30s

volumes:
  postgres:
