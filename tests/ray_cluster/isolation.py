"""Runs a command where Ray can reach nothing but loopback: python -m tests.ray_cluster.isolation.

Left to itself, Ray contacts cloud metadata addresses, a public DNS address and its usage server.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.services.minio import foreign_variables

ROOT = Path(__file__).parents[2]
MARK = "TENSORWELL_RAY_ISOLATED"
_LOOPBACK_UP = """
import fcntl, socket, struct
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
"""
# The shell stays, to reap orphans. When it ends, so does every process of its PID namespace.
_SHELL = ["sh", "-c", '"$0" -c "$1" && shift && "$@"; exit $?', sys.executable, _LOOPBACK_UP]
_OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]


def _namespace():
    """The strictest prefix that works here, or none, which leaves only the settings."""
    for processes in (_OWN_PROCESSES, []) if shutil.which("unshare") else ():
        for user in ([], ["--map-root-user"]):
            prefix = ["unshare", "--net", *user, *processes, *_SHELL]
            if not subprocess.run([*prefix, "true"], capture_output=True).returncode:
                return prefix
    return []


def run_isolated(command, **options):
    # Under /tmp, since Ray's socket paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        socket.socket() as usage_server,
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        usage_server.bind(("127.0.0.1", 0))
        foreign = {*foreign_variables(), *(n for n in os.environ if n.startswith(("RAY_", "XDG_")))}
        environment = {name: value for name, value in os.environ.items() if name not in foreign}
        environment |= {
            MARK: "1",
            "HOME": home,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{usage_server.getsockname()[1]}",
        }
        return subprocess.run([*_namespace(), *command], env=environment, cwd=ROOT, **options)


if __name__ == "__main__":
    sys.exit(run_isolated(sys.argv[1:]).returncode)
