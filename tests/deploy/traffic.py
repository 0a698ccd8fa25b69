"""Clients that keep asking a loopback server, and check each answer."""

import contextlib
import threading
from collections import Counter

import httpx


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
