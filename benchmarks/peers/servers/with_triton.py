"""Writes a model repository, and becomes the Triton server of the nvidia-pytriton wheel."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import model_code as code

here, packages = Path(__file__).parent, Path(sysconfig.get_path("purelib"))
triton = packages / "pytriton" / "tritonserver"
stub = (
    triton / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
)
if not (triton / "backends" / "python" / stub.name).exists():
    shutil.copy(stub, triton / "backends" / "python")


def listed(tensors):
    kinds = {"tensor(float)": "TYPE_FP32", "tensor(int64)": "TYPE_INT64"}
    return ", ".join(
        f'{{ name: "{t.name}" data_type: {kinds[t.type]} '
        f"dims: {[size if isinstance(size, int) else -1 for size in t.shape[1:]]} }}"
        for t in tensors
    )


session = code.Model().session
folder = Path.cwd() / "repository" / "model"
(folder / "1").mkdir(parents=True)
shutil.copy(here / "triton_model.py", folder / "1" / "model.py")
(folder / "config.pbtxt").write_text(f"""
backend: "python"
max_batch_size: {code.BATCH}
input [ {listed(session.get_inputs())} ]
output [ {listed(session.get_outputs())} ]
instance_group [ {{ count: {code.WORKERS} kind: KIND_CPU }} ]
{"dynamic_batching { }" if code.BATCH > 1 else ""}
""")
os.environ.update(
    PEER_PATH=os.pathsep.join([str(here), str(packages)]),
    PYTHONHOME=sys.base_prefix,
    LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"),
)
server = str(triton / "bin" / "tritonserver")
os.execl(
    server,
    server,
    f"--model-repository={folder.parent}",
    f"--backend-directory={triton / 'backends'}",
    f"--backend-config=python,shm-region-prefix-name=peer{code.PORT}",
    "--http-address=127.0.0.1",
    f"--http-port={code.PORT}",
    "--allow-grpc=false",
    "--allow-metrics=false",
    "--exit-timeout-secs=1",
)
