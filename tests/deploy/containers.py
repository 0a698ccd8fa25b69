"""Containers of the images that build-image has made."""

import contextlib
from pathlib import Path

from tests.deploy.programs import run


@contextlib.contextmanager
def container_of(image):
    name = run("buildah", "from", "--pull-never", image).strip()
    try:
        print(f"\n{image}: {megabytes_of(name)} MB unpacked")
        yield name
    finally:
        run("buildah", "rm", name)


def root_of(container):
    return Path(run("buildah", "mount", container).strip())


def megabytes_of(container):
    return int(run("du", "--summarize", "--block-size=1MB", root_of(container)).split()[0])
