"""Clients that keep asking a server, and check each answer."""

import contextlib
import threading
from collections import Counter

import httpx


def ask_double(client, number):
    reply = client.post("/v1/models/double:predict", json={"instances": [[number, 1, 2, 3]]})
    right = reply.status_code == 200 and reply.json()["predictions"] == [[2 * number, 2, 4, 6]]
    return "right" if right else f"{reply.status_code} {reply.text}"


@contextlib.contextmanager
def traffic(url, ask, *, clients, pause):
    """Counts what `ask(client, number)` returns, or the name of what it raises. Nothing retries."""
    stop, lock, seen = threading.Event(), threading.Lock(), Counter()

    def keep_asking(first):
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            for number in range(first, 1_000_000, clients):
                try:
                    outcome = ask(client, number)
                except Exception as error:
                    outcome = repr(error)
                with lock:
                    seen[outcome] += 1
                if stop.wait(pause):
                    return

    threads = [threading.Thread(target=keep_asking, args=(n,)) for n in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        stop.set()
        for thread in threads:
            thread.join()
