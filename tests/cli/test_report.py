import re

from ortserve.app.cli.report import show
from ortserve.app.formats.entry import ModelEntry, Port, ServedModel, Signature
from ortserve.workers.ipc.traits import Finding, ModelTraits, TensorSpec, Timing

HOSTILE = "[red]x[/] :smile: \x1b[2J"


def test_the_report_shows_everything_and_names_stay_text(capsys):
    traits = ModelTraits(
        inputs=(TensorSpec(HOSTILE, "FP32", ("batch", 4)),),
        outputs=(),
        independent_rows=True,
        report=(Finding("Is padding harmless?", "no", f"because of {HOSTILE}", warning=True),),
    )
    signature = Signature(
        inputs={HOSTILE: Port(name=HOSTILE, datatype="FP32", shape=(-1, 4))},
        outputs={"p": Port(name="p", datatype="FP32", shape=(-1, 2), classes=("tea", "milk"))},
    )
    entry = ModelEntry(name=HOSTILE, folder=".", load_spec=None, warnings=("a key is ignored",))
    timings = (Timing(4, 32, 0.002),)
    show(ServedModel(load_id=1, entry=entry, traits=traits, signature=signature, timings=timings))
    text = capsys.readouterr().out
    assert text.count(r"[red]x[/] :smile: \x1b[2J") == 3
    for line in (r"FP32 +\[batch, 4\]", "classes: tea, milk", r"no \(warning\)", "key is ignored"):
        assert re.search(line, text), text
    assert re.search(r"4 +32 +2\.000 +2,000\.0", text)
