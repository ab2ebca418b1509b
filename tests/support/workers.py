"""Starts several worker processes on this machine."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

from helpers import finish, start_python


@contextlib.contextmanager
def started(count, script, *arguments, replicas=1):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}})
        for i in range(count)
    ]
    workers = [
        start_python(script, *arguments, TF_CONFIG=config, REPLICAS=str(replicas))
        for config in configs
    ]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def finish_all(workers):
    """Side by side, since one that fills its pipe would hold up the others."""
    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(lambda worker: finish(worker, timeout=1800), workers))
