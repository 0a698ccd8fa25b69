"""Under a dry GPU, prints the small exports whose sessions refuse to capture graphs."""

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites.host_values import move_host_values
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.sessions import open_session
from tests.workers.study.test_exports import EXPORTS, exported

gpu.prepare()
load_spec, device = LoadSpec(name="m", path=""), Device("cuda", 1)
options = gpu.card_of(device).api.provider_options(True)
for name in EXPORTS:
    model = move_host_values(exported(name)).SerializeToString()
    try:
        open_session(model, load_spec, device, provider_options=options)
    except LoadError as error:
        print(name, error)
