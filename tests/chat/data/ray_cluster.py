"""A Ray cluster of two nodes and an S3 server, in a network namespace that has only loopback.

`IsolatedCluster` runs this file in that namespace, and sends it one Python command line at a time.
"""

import contextlib
import json
import os
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ROOT, need

S3_PORT = 9000
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
}
# With its own process namespace too, the kernel ends every process of the cluster when the first ends.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


class IsolatedCluster:
    def __init__(self):
        tools = shutil.which("unshare") and shutil.which("ip")
        need(tools and subprocess.run([*UNSHARE, "true"], check=False).returncode == 0, "a network namespace")
        self.scratch = tempfile.mkdtemp(prefix="ray-")  # short, since it holds Unix sockets
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "AWS_"))}
        self.process = subprocess.Popen(
            [*UNSHARE, sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=inherited
            | ENVIRONMENT
            | {"RAY_TMPDIR": self.scratch, "HOME": self.scratch, "PYTHONUSERBASE": site.getuserbase()},
        )
        self.address = self._reply()

    def _reply(self):
        line = self.process.stdout.readline()
        assert line, "the cluster has ended"
        return json.loads(line)

    def python(self, *arguments, kill_worker_at=None):
        """Run Python beside the cluster. Once the path `kill_worker_at` exists, kill a busy worker."""
        print(json.dumps([arguments, kill_worker_at], default=str), file=self.process.stdin, flush=True)
        return self._reply()

    def close(self):
        self.process.communicate(timeout=60)
        shutil.rmtree(self.scratch, ignore_errors=True)


def kill_a_busy_worker():
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::MapBatches"):
                process.kill()
                return True
    return False


def run(arguments, kill_worker_at):
    killed = False
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        job = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        deadline = time.monotonic() + 300
        while job.poll() is None:
            if kill_worker_at and not killed and Path(kill_worker_at).exists():
                killed = kill_a_busy_worker()
            if time.monotonic() > deadline:
                job.kill()
            time.sleep(0.02)
        out.seek(0)
        err.seek(0)
        return {"code": job.returncode, "stdout": out.read(), "stderr": err.read(), "killed": killed}


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    import logging

    from moto.server import ThreadedMotoServer
    from ray.cluster_utils import Cluster

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False).start()
    cluster = Cluster(shutdown_at_exit=False)
    for _ in range(2):
        cluster.add_node(
            num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=200 << 20
        )
    print(json.dumps(cluster.address), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve()
