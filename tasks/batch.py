"""Run trials and training jobs on AWS Batch."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from vendimia import progress, storage
from vendimia.config.schema import Batch, Params, seconds
from vendimia.errors import TransientError, UserError
from vendimia.layout import Workspace
from vendimia.stage_table import Stage
from vendimia.stages import remote
from vendimia.storage import aws_client, aws_errors
from vendimia.tasks.processes import raise_failure

ON_A_MACHINE = ("STARTING", "RUNNING")
ENDED = ("SUCCEEDED", "FAILED")
# Batch gives this reason when the instance under a job goes away, as in a Spot interruption.
# It retries whatever no rule matches, hence the second rule.
RETRY_RULES = [{"onStatusReason": "Host EC2*", "action": "RETRY"}, {"onReason": "*", "action": "EXIT"}]


class BatchJobs:
    def __init__(self, workspace: Workspace, params: Params, settings: Batch) -> None:
        self._workspace, self._params, self._settings = workspace, params, settings
        self._following: set[str] = set()
        self._cancelled = threading.Event()
        self._submitting, self._sending = threading.Lock(), threading.Lock()

    def run(self, step: Stage, name: str, key: str, weights: Mapping[str, str]) -> Any:
        title = f"{name}-{key}"
        with self._sending:  # the jobs share most of their inputs
            folder = remote.send(self._workspace, self._params, step, name, key, weights, self._settings.staging)
        if "files" not in remote.outcome(folder):
            with aws_errors(f"the Batch queue {self._settings.queue}"):
                job = self._follow(self._attach(title, folder), title)
            outcome = remote.outcome(folder)
            raise_failure(outcome)
            if "files" not in outcome:
                reason = job.get("container", {}).get("reason") or job.get("statusReason", "no reason given")
                raise UserError(f"Batch job {job['jobId']} ended as {job['status']} without a result: {reason}.")
        return remote.receive(self._workspace, folder, name, key)

    def cancel(self) -> None:
        with self._submitting:
            self._cancelled.set()
        for job_id in list(self._following):
            self._terminate(job_id, "The Vendimia run was cancelled")

    def _attach(self, title: str, folder: str) -> str:
        """Find the job that an earlier flow left running on the same inputs, or submit one."""
        client, job_name = aws_client("batch"), f"{title}-{folder.rpartition('/')[2]}"
        pages = client.get_paginator("list_jobs").paginate(
            jobQueue=self._settings.queue, filters=[{"name": "JOB_NAME", "values": [job_name]}]
        )
        live = [job["jobId"] for page in pages for job in page["jobSummaryList"] if job["status"] not in ENDED]
        with self._submitting:
            if self._cancelled.is_set():
                raise UserError("The run was cancelled.")
            job_id = live[0] if live else self._submit(job_name, folder)
            self._following.add(job_id)
        progress.say(f"{title}: {'reattached to' if live else 'submitted'} Batch job {job_id}.")
        return str(job_id)

    def _submit(self, job_name: str, folder: str) -> str:
        if "error" in remote.outcome(folder):
            storage.delete(f"{folder}/outcome.json")
        answer = aws_client("batch").submit_job(
            jobName=job_name,
            jobQueue=self._settings.queue,
            jobDefinition=self._settings.job_definition,
            containerOverrides={
                "command": ["python", "-m", "vendimia.stages.remote", folder],
                "resourceRequirements": [{"type": "GPU", "value": "1"}],
            },
            retryStrategy={"attempts": self._settings.attempts, "evaluateOnExit": RETRY_RULES},
        )
        return str(answer["jobId"])

    def _follow(self, job_id: str, title: str) -> dict[str, Any]:
        tokens: dict[str, str] = {}
        waiting_since = time.monotonic()
        while True:
            ours = aws_client("batch").describe_jobs(jobs=list({job_id} | self._following))["jobs"]
            # A job that was just submitted may not be listed yet.
            job = next((each for each in ours if each["jobId"] == job_id), {"status": "SUBMITTED"})
            _show_logs(job, title, tokens)
            if job["status"] in ENDED:
                self._following.discard(job_id)
                return dict(job)
            # Waiting behind the run's other jobs does not count towards the queue timeout.
            if any(each["status"] in ON_A_MACHINE for each in ours):
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > seconds(self._settings.queue_timeout):
                self._terminate(job_id, "No machine came in time")
                reason = job.get("statusReason") or "check the compute environment's state and the GPU Spot quota"
                raise UserError(f"Batch job {job_id} got no machine in {self._settings.queue_timeout}: {reason}.")
            if self._cancelled.wait(seconds(self._settings.poll)):
                raise UserError("The run was cancelled.")

    def _terminate(self, job_id: str, reason: str) -> None:
        # Unlike CancelJob, this ends a job in any state.
        aws_client("batch").terminate_job(jobId=job_id, reason=reason)
        self._following.discard(job_id)


def _show_logs(job: dict[str, Any], title: str, tokens: dict[str, str]) -> None:
    """Print each attempt's new lines. `tokens` holds how far each stream was read."""
    container = job.get("container", {})
    group = container.get("logConfiguration", {}).get("options", {}).get("awslogs-group", "/aws/batch/job")
    containers = [*(attempt.get("container", {}) for attempt in job.get("attempts", [])), container]
    for stream in dict.fromkeys(each["logStreamName"] for each in containers if each.get("logStreamName")):
        try:
            while True:
                position = {"nextToken": tokens[stream]} if stream in tokens else {}
                with aws_errors(group):
                    page = aws_client("logs").get_log_events(
                        logGroupName=group, logStreamName=stream, startFromHead=True, **position
                    )
                for event in page["events"]:
                    progress.say(f"{title} | {event['message']}")
                if tokens.get(stream) == page["nextForwardToken"]:  # an empty page is not yet the end
                    break
                tokens[stream] = page["nextForwardToken"]
        except (UserError, TransientError):
            continue  # the stream is named before it exists, and a missing log must not fail the job
