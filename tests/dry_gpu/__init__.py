"""Stand-ins for NVIDIA's libraries, under which ONNX Runtime's real CUDA provider needs no GPU.

Kernels compute nothing, so outputs are zeros and times are guesses. docs/design/gpu.md says what a
dry GPU shows. Its settings, with their defaults:

    DRY_GPUS=1, DRY_MEMORY_GB=80      the devices, and the memory of each
    DRY_LAUNCH_US=3, DRY_SLOWDOWN=1   the host's time for a launch; a factor on the kernels' times
    DRY_PLAN_MS=0                     the time to build one cuDNN plan; an H200 took about 27
    DRY_AGREES=1                      0 lets the server see that zeros are not the CPU's answers
    DRY_TRACE=0                       1 prints every memory, stream and graph call
"""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections import Counter, defaultdict
from importlib import util
from pathlib import Path

HERE = Path(__file__).parent
COUNTS = (
    *("launches", "replays", "captures", "waits", "waited_ns", "copies", "pageable_copies"),
    *("allocations", "bytes", "peak_bytes", "plans", "busy_ns", "violations"),
)
LIBRARIES = (
    *("cudart.so.13", "cublas.so.13", "cublasLt.so.13", "curand.so.10", "cufft.so.12"),
    *("nvrtc.so.13", "cudnn.so", "cudnn.so.9", "nvidia-ml.so.1", "cuda.so.1"),
)


class DryGpu:
    """The environment for processes that share one set of counts, and those counts."""

    def __init__(self, folder, **settings):
        """A setting such as `plan_ms=27` becomes DRY_PLAN_MS."""
        self._counts = Path(folder, "counts")
        self._counts.mkdir(parents=True)
        search = filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")])
        self.environment = {
            "LD_LIBRARY_PATH": str(built()),
            "PYTHONPATH": os.pathsep.join(search),
            "DRY_COUNTS": str(self._counts),
            # Verdicts reached on zeros must never reach a real server's cache.
            "ORTSERVE_CACHE": str(Path(folder, "cache")),
            "ORTSERVE_DEVICE": "cuda",
            **{f"DRY_{name.upper()}": str(value) for name, value in settings.items()},
        }

    def counts(self, pid="*"):
        return counts(self._counts, pid)


def counts(folder=None, pid="*"):
    """What all processes, or one, have asked of the device; by default, on this one's dry GPU."""
    total = Counter()
    for path in Path(folder or os.environ["DRY_COUNTS"]).glob(str(pid)):
        if content := path.read_bytes():
            total.update(dict(zip(COUNTS, struct.unpack(f"{len(COUNTS)}q", content), strict=True)))
    return total


def lack():
    """Why this machine cannot have a dry GPU, or None."""
    if not _provider().exists():
        return "this ONNX Runtime has no CUDA provider"
    if util.find_spec("nvidia"):
        return "NVIDIA's own libraries are installed here, and would be loaded instead"
    if not all(map(shutil.which, ("cc", "nm"))):
        return "it needs a C compiler and binutils"
    return None if _headers() else "CUDA's headers are not under CUDA_HOME"


@functools.cache
def built():
    """The folder of the libraries, which are compiled once for these sources and this provider."""
    sources = [path.read_bytes() for path in sorted((HERE / "stand_in").iterdir())]
    key = hashlib.sha256(repr((sources, _provider().stat().st_size)).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"ortserve-dry-gpu-{os.getuid()}-{key}")
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / f"lib{LIBRARIES[-1]}").exists():
            _compile(folder)
    return folder


def _compile(folder):
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", _provider()], text=True)
    imported = re.findall(r" (_*cu\w+)(?:@(\S+))?", listing)
    looked_up = re.findall(rb"\0(cudnn[A-Z]\w*)(?=\0)", _provider().read_bytes())
    names = {name for name, _ in imported} | {name.decode() for name in looked_up}
    # Whatever has no stand-in of its own succeeds and does nothing.
    rest = "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
    (folder / "rest.c").write_text(rest)
    versions = defaultdict(str)
    for name, library in imported:
        versions[library] += f"{name}; "
    script = "".join(f"{library} {{ {text}}};\n" for library, text in versions.items() if library)
    (folder / "versions").write_text(script)
    flags = "-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-Wl,--version-script=versions"
    sources = HERE / "stand_in/library.c", "rest.c"
    subprocess.run(
        ["cc", *flags, "-I", _headers(), *sources, "-o", "dry.so"], cwd=folder, check=True
    )
    for library in LIBRARIES:
        (folder / f"lib{library}").unlink(missing_ok=True)
        (folder / f"lib{library}").symlink_to("dry.so")


def _provider():
    package = Path(util.find_spec("onnxruntime").submodule_search_locations[0])
    return package / "capi/libonnxruntime_providers_cuda.so"


def _headers():
    include = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include").absolute()
    return include if (include / "driver_types.h").exists() else None
