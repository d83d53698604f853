"""A real S3 server on loopback, with made-up credentials."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
from obstore.store import from_url

from examples.local_server import free_ports
from tests.support.server import wait_for

BUCKET = "s3://adapters"


class S3:
    def __init__(self, home):
        self._home, (self._port,) = home, free_ports(1)
        (home / BUCKET.removeprefix("s3://")).mkdir(parents=True)
        self.url = f"http://127.0.0.1:{self._port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_REGION": "us-east-1",
            # With keys, the library looks for no others. If it did, it would only ask this server.
            "AWS_METADATA_ENDPOINT": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "*",
            "NO_PROXY": "*",
        }

    def start(self):
        env = {"MINIO_ROOT_USER": "made-up", "MINIO_ROOT_PASSWORD": "made-up-secret"}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        command = [Path(sys.executable).with_name("minio"), "server", "--quiet", self._home]
        command += [f"--address=127.0.0.1:{self._port}", f"--certs-dir={self._home}/../certs"]
        self.process = subprocess.Popen(command, env=os.environ | env, stderr=subprocess.DEVNULL)

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/minio/health/cluster", trust_env=False).is_success

        wait_for(is_up, 120, 0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def store(self):
        """Needs `env` to be set."""
        return from_url(BUCKET, client_options={"allow_http": True})

    def upload(self, folder, prefix):
        """As `aws s3 sync` would."""
        store = self.store()
        for path in filter(Path.is_file, folder.rglob("*")):
            store.put(f"{prefix}/{path.relative_to(folder)}", path)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
