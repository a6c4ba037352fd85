from tests.services.fixtures import minio, proxy, url  # noqa: F401
