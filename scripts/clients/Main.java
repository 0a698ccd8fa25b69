import java.util.List;
import org.openapitools.client.ApiClient;
import org.openapitools.client.ApiException;
import org.openapitools.client.api.InferenceApi;
import org.openapitools.client.api.ModelsApi;
import org.openapitools.client.model.*;

/** Calls the server at args[0] through the client that openapi-generator made. */
public class Main {
  public static void main(String[] args) throws ApiException {
    // Left at its defaults, so that each POST asks for an upgrade to HTTP/2.
    var client = new ApiClient();
    client.updateBaseUri(args[0]);
    var models = new ModelsApi(client);
    var generic = new InferenceApi(client);

    var row = new TallyInstance().features(List.of(1.5f, -2f)).count(1L << 40).label("café");
    var tally = models.predictTally(new TallyInstances().addInstancesItem(row)).getPredictions().get(0);
    print("tally", tally.getScaled().get(0), tally.getScaled().get(1), tally.getTotal(), tally.getEcho());
    var pair = new TripleInstances().addInstancesItem(List.of(1f, 2f));
    var triple = models.predictTriple(pair).getPredictions().get(0);
    print("triple", triple.get(0), triple.get(1));
    var scores = new ClassesInstances().addInstancesItem(List.of(0.25f, 0.75f));
    print("classes", models.predictClasses(scores).getPredictions().get(0).get("yes"));
    var texts = new RepeatInstances().addInstancesItem(new RepeatInstance().text("a").suffix("b"));
    print("repeat", String.join(",", models.predictRepeat(texts).getPredictions().get(0)));

    var x = new InferInput().name("x").datatype(Datatype.FP32).shape(List.of(1L, 2L)).data(List.of(1, 2));
    var request = new InferRequest().addInputsItem(x);
    var output = generic.infer("triple", request).getOutputs().get(0);
    print("infer", output.getName(), output.getData().get(0), output.getData().get(1));
    var tensor = generic.modelMetadata("triple").getInputs().get(0);
    print("metadata", tensor.getName(), tensor.getDatatype());
    try {
      generic.infer("nothing", request);
    } catch (ApiException error) {
      print("missing", error.getCode());
    }
  }

  private static void print(Object... words) {
    System.out.println(String.join(" ", List.of(words).stream().map(String::valueOf).toList()));
  }
}
