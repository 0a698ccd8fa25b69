import re

from app.cli.report import show
from app.models.entry import ModelEntry, Port, ServedModel, Signature
from workers.findings import Finding, Findings, TensorSpec, Timing

HOSTILE = "[red]x[/] :smile: \x1b[2J"


def test_the_report_shows_everything_and_names_stay_text(capsys):
    findings = Findings(
        inputs=(TensorSpec(HOSTILE, "FP32", ("batch", 4)),),
        outputs=(),
        independent_rows=True,
        report=(Finding("Is padding harmless?", "no", f"because of {HOSTILE}", warning=True),),
    )
    signature = Signature(
        inputs={HOSTILE: Port(name=HOSTILE, datatype="FP32", shape=(-1, 4))},
        outputs={"p": Port(name="p", datatype="FP32", shape=(-1, 2), classes=("tea", "milk"))},
    )
    entry = ModelEntry(name=HOSTILE, folder=".", recipe=None, warnings=("a key is ignored",))
    timings = (Timing(4, 32, 0.002),)
    show(ServedModel(load=1, entry=entry, findings=findings, signature=signature, timings=timings))
    text = capsys.readouterr().out
    assert text.count(r"[red]x[/] :smile: \x1b[2J") == 3
    for line in (r"FP32 +\[batch, 4\]", "classes: tea, milk", r"no \(warning\)", "key is ignored"):
        assert re.search(line, text), text
    assert re.search(r"4 +32 +2\.000 +2,000\.0", text)
