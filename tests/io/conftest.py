from tests.io.server import loopback_only, refusing_url, server  # noqa: F401
from tests.io.stores import bucket, folder, no_cloud, remote, s3, s3_endpoint, slow_s3, web  # noqa: F401
