"""Where and how the stages run: as Prefect tasks, in worker processes, on AWS Batch."""
