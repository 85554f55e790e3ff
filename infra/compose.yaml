# A Prefect server on PostgreSQL, a worker, and S3. docs/unattended.md shows how to use it.
name: vendimia

x-vendimia: &vendimia
  image: vendimia
  platform: linux/amd64
  restart: unless-stopped

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?choose an access key for the S3 service}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?choose a secret key for the S3 service}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password of letters and digits for PostgreSQL}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -U, prefect]
      interval: 5s
      retries: 20

  prefect:
    <<: *vendimia
    build: {context: .., dockerfile: infra/Dockerfile}
    command: [prefect, server, start, --host, 0.0.0.0, --analytics-off]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/vendimia/ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 40

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -dir=/data, -s3, -master.telemetry=false]
    environment: *s3-keys
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]

  worker:
    <<: *vendimia
    pull_policy: never  # the prefect service builds the image
    command: [prefect, worker, start, --pool, vendimia, --type, process]
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_DEFAULT_REGION: us-east-1
      PREFECT_API_URL: http://prefect:4200/api
      VENDIMIA_WORKSPACE: /workspace
    shm_size: 2gb
    volumes: ["workspace:/workspace", "home:/home/vendimia"]
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_started}

volumes:
  home:
  postgres:
  s3:
  workspace:
