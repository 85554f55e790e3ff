# A server for one workspace's champion, without PyTorch, Spark, Java or Prefect. Build it from the project's root:
#   docker build -f infra/serving.Dockerfile -t vendimia-serve .
FROM python:3.14-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends git openssh-client tini \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/source
RUN pip install --no-cache-dir --no-compile --constraint /tmp/source/constraints.txt --requirement /tmp/source/infra/serving.txt \
    && pip install --no-cache-dir --no-deps /tmp/source \
    && rm -r /tmp/source

RUN useradd --create-home --uid 1000 vendimia && install -d -o vendimia /workspace
USER 1000
WORKDIR /workspace
ENV LC_ALL=C.UTF-8 PYTHONUNBUFFERED=1
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/v2/health/ready')"]

# The command is the data set's name, and any further options.
ENTRYPOINT ["tini", "--", "vendimia", "serve", "--host", "0.0.0.0"]
