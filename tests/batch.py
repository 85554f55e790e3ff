"""A stand-in for AWS Batch's scheduler. moto checks each submission; the command then really runs.

A job gets its own process, an empty folder and S3, and its output goes to CloudWatch Logs on moto.
"""

import contextlib
import fnmatch
import json
import subprocess
import tempfile
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.exceptions import ClientError
from ruamel.yaml import YAML

from tests.bench import ROOT, environment
from tests.servers import kill

LOG_GROUP = "/aws/batch/job"


def deploy_stack(moto_url, **parameters):
    """Create infra/cloudformation.yaml on moto. Returns its outputs."""
    ec2, stacks = (boto3.client(service, endpoint_url=moto_url) for service in ("ec2", "cloudformation"))
    subnet, name = ec2.describe_subnets()["Subnets"][0], f"v{uuid.uuid4().hex[:8]}"
    values = {"Image": "vendimia", "Vpc": subnet["VpcId"], "Subnets": subnet["SubnetId"]}
    # moto insists on two roles that AWS supplies by itself, or does not need for this allocation strategy.
    template = (ROOT / "infra/cloudformation.yaml").read_text()
    template = template.replace("Type: MANAGED", "Type: MANAGED\n      ServiceRole: !GetAtt InstanceRole.Arn")
    template = template.replace("Type: SPOT", "Type: SPOT\n        SpotIamFleetRole: !GetAtt InstanceRole.Arn")
    # It also takes a list's default for one word.
    values |= {"InstanceTypes": YAML().load(template)["Parameters"]["InstanceTypes"]["Default"], **parameters}
    stacks.create_stack(
        StackName=name,
        TemplateBody=template,
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in values.items()],
        Capabilities=["CAPABILITY_IAM"],
    )
    return {
        each["OutputKey"]: each["OutputValue"]
        for each in stacks.describe_stacks(StackName=name)["Stacks"][0]["Outputs"]
    }


class Scheduler:
    def __init__(self, moto_url):
        self.jobs, self.processes = {}, {}
        self.machines = threading.Event()  # jobs stay RUNNABLE until it is set
        self._moto, self._logs = (boto3.client(service, endpoint_url=moto_url) for service in ("batch", "logs"))
        with contextlib.suppress(self._logs.exceptions.ResourceAlreadyExistsException):
            self._logs.create_log_group(logGroupName=LOG_GROUP)

    def submitjob(self, request):
        job_id = self._moto.submit_job(**request)["jobId"]
        job = {"jobId": job_id, "jobName": request["jobName"], "status": "RUNNABLE", "attempts": [], "container": {}}
        self.jobs[job_id] = job | {"statusReason": "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"}
        threading.Thread(target=self._run, args=(self.jobs[job_id], request), daemon=True).start()
        return job

    def describejobs(self, request):
        return {"jobs": [self.jobs[job_id] for job_id in request["jobs"]]}

    def listjobs(self, request):
        """The first page is empty, as AWS's may be."""
        if "nextToken" not in request:
            return {"jobSummaryList": [], "nextToken": "more"}
        return {
            "jobSummaryList": [job for job in self.jobs.values() if job["jobName"] in request["filters"][0]["values"]]
        }

    def terminatejob(self, request):
        self.jobs[request["jobId"]].update(status="FAILED", statusReason=request["reason"])
        if request["jobId"] in self.processes:
            kill(self.processes[request["jobId"]])
        return {}

    def _run(self, job, request):
        self.machines.wait()
        for attempt in range(request["retryStrategy"]["attempts"]):
            if job["status"] == "FAILED":
                return
            code = self._attempt(job, request["containerOverrides"]["command"], f"{job['jobId']}/{attempt}")
            if job["status"] == "FAILED":
                return
            reason = "Host EC2 (instance i-0) terminated." if code < 0 else "Essential container in task exited"
            job["attempts"].append({"container": job["container"], "statusReason": reason})
            rules = request["retryStrategy"]["evaluateOnExit"]
            action = next(
                (r["action"] for r in rules if fnmatch.fnmatch(reason, r.get("onStatusReason", "*"))), "RETRY"
            )
            if code == 0 or action == "EXIT":
                break
        job.update(status="FAILED" if code else "SUCCEEDED", statusReason=reason)

    def _attempt(self, job, command, stream):
        with tempfile.TemporaryDirectory() as home:
            env = {
                key: value
                for key, value in environment().items()
                if key.startswith(("AWS_", "PATH", "OMP_", "HF_HUB_OFF"))
            }
            process = self.processes[job["jobId"]] = subprocess.Popen(
                command,
                cwd=home,
                env=env | {"HOME": home, "TMPDIR": home},
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            job.update(status="RUNNING", container={"logStreamName": stream})
            self._logs.create_log_stream(logGroupName=LOG_GROUP, logStreamName=stream)
            for line in process.stdout:
                event = {"timestamp": int(time.time() * 1000), "message": line.strip()}
                self._logs.put_log_events(logGroupName=LOG_GROUP, logStreamName=stream, logEvents=[event])
            return process.wait()


@contextlib.contextmanager
def serving(scheduler):
    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, answer = 200, getattr(scheduler, self.path.rpartition("/")[2])(request)
            except ClientError as error:
                status, answer = 400, {"__type": "ClientException", "message": error.response["Error"]["Message"]}
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            for job_id in scheduler.jobs:
                scheduler.terminatejob({"jobId": job_id, "reason": "The test is over"})
