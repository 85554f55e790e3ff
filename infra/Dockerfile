# One image for the Prefect worker, AWS Batch jobs and Spark executors. Build it from the project's root:
#   docker build -f infra/Dockerfile -t vendimia .
# PyTorch's wheels bring the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
# The stack's instances are x86-64, whatever machine builds the image.
FROM --platform=linux/amd64 python:3.14-slim-bookworm

# Spark's launch scripts need ps, and torch.compile needs C and C++ compilers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ gcc git libc6-dev openjdk-17-jre-headless openssh-client procps tini \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt /tmp/source && rm -r /tmp/source
COPY prefect.yaml /opt/vendimia/

RUN useradd --create-home --uid 1000 vendimia && install -d -o vendimia /workspace
USER 1000
WORKDIR /workspace
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1 DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false

# AWS Batch replaces the command but not the entry point.
ENTRYPOINT ["tini", "--"]
CMD ["vendimia", "--help"]
