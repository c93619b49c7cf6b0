# Untested: it was written without a Docker engine at hand. It is for development, not production.
#   POSTGRES_PASSWORD=... docker compose up --detach
#   export TELLWHY_DB=postgresql://tellwhy@127.0.0.1/tellwhy PGPASSWORD=...
services:
  postgres:
    image: pgvector/pgvector:pg18
    environment:
      POSTGRES_USER: tellwhy
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["journal:/var/lib/postgresql"]
  temporal:
    image: temporalio/temporal:1.7.0
    command: server start-dev --ip 0.0.0.0
    ports: ["127.0.0.1:7233:7233", "127.0.0.1:8233:8233"]
volumes:
  journal:
