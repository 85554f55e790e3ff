"""s3fs, with the few defaults changed that would misread a key or slow a large source down."""

from typing import Any

from s3fs import S3FileSystem


class S3(S3FileSystem):
    """Credentials and AWS_ENDPOINT_URL come from the usual AWS chain."""

    connect_timeout = read_timeout = 60  # as boto3 waits
    retries = 2  # these multiply botocore's own, and five would wait many minutes for a stalled server

    def split_path(self, path: str) -> tuple[str, str, None]:
        """s3fs would cut a key at `?versionId=`, and then read or delete another file."""
        bucket, _, key = path.removeprefix("s3://").partition("/")
        return bucket, key, None

    async def _find(self, path: str, detail: bool) -> dict[str, dict[str, Any]]:
        """s3fs also builds the tree of folders, in time quadratic in their number."""
        bucket, prefix, _ = self.split_path(path)
        keys = self._iterdir(bucket, delimiter="", prefix=prefix)
        return {key["name"]: {"size": key["size"], "ETag": key["ETag"]} async for key in keys}

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """One request, without asking for the size first."""
        try:
            return await super()._cat_file(path, start=start, end=end, max_concurrency=1)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):  # S3 refuses every range of an empty file
                return b""
            raise
