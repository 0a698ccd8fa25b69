"""Calls the server at argv[1] through the client that openapi-python-client made."""

import sys

from served import Client, models
from served.api.inference import infer, model_metadata
from served.api.models import predict_classes, predict_repeat, predict_tally, predict_triple

with Client(sys.argv[1], httpx_args={"trust_env": False}) as client:
    row = models.TallyInstance(features=[1.5, -2], count=2**40, label="café")
    (tally,) = predict_tally.sync(client=client, body=models.TallyInstances([row])).predictions
    print("tally", *tally.scaled, tally.total, tally.echo)
    triple = predict_triple.sync(client=client, body=models.TripleInstances([[1, 2]]))
    print("triple", *triple.predictions[0])
    classes = predict_classes.sync(client=client, body=models.ClassesInstances([[0.25, 0.75]]))
    print("classes", classes.predictions[0]["yes"])
    texts = models.RepeatInstances([models.RepeatInstance(text="a", suffix="b")])
    print("repeat", ",".join(predict_repeat.sync(client=client, body=texts).predictions[0]))
    request = models.InferRequest([models.InferInput("x", models.Datatype.FP32, [1, 2], [1, 2])])
    (output,) = infer.sync("triple", client=client, body=request).outputs
    print("infer", output.name, *output.data)
    (tensor,) = model_metadata.sync("triple", client=client).inputs
    print("metadata", tensor.name, tensor.datatype)
    print("missing", infer.sync_detailed("nothing", client=client, body=request).status_code.value)
