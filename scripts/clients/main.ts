// Calls the server at argv[2] through the client that openapi-generator made.
import { Configuration, InferenceApi, InferRequest, ModelsApi, ResponseError } from "./index";

declare const process: { argv: string[] };
const fixed = (values: number[]) => values.map((value) => value.toFixed(1));

async function main() {
  const configuration = new Configuration({ basePath: process.argv[2] });
  const models = new ModelsApi(configuration);
  const generic = new InferenceApi(configuration);

  const instances = [{ features: [1.5, -2], count: 2 ** 40, label: "café" }];
  const [tally] = (await models.predictTally({ tallyInstances: { instances } })).predictions;
  console.log("tally", ...fixed(tally.scaled), `${tally.total}`, tally.echo);
  const triple = await models.predictTriple({ tripleInstances: { instances: [[1, 2]] } });
  console.log("triple", ...fixed(triple.predictions[0]));
  const classes = await models.predictClasses({ classesInstances: { instances: [[0.25, 0.75]] } });
  console.log("classes", `${classes.predictions[0].yes}`);
  const repeatInstances = { instances: [{ text: "a", suffix: "b" }] };
  console.log("repeat", (await models.predictRepeat({ repeatInstances })).predictions[0].join());

  const inferRequest: InferRequest = {
    inputs: [{ name: "x", datatype: "FP32", shape: [1, 2], data: [1, 2] }],
  };
  const [output] = (await generic.infer({ name: "triple", inferRequest })).outputs;
  console.log("infer", output.name, ...fixed(output.data!));
  const [tensor] = (await generic.modelMetadata({ name: "triple" })).inputs;
  console.log("metadata", tensor.name, tensor.datatype);
  await generic
    .infer({ name: "nothing", inferRequest })
    .catch((error: ResponseError) => console.log("missing", `${error.response.status}`));
}

main();
