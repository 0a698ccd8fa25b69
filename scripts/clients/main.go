// Calls the server at argv[1] through the client that openapi-generator made.
package main

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"

	"example.com/ortserve/served"
)

func must[T any](value T, _ *http.Response, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	configuration := served.NewConfiguration()
	configuration.Servers = served.ServerConfigurations{{URL: os.Args[1]}}
	client, ctx := served.NewAPIClient(configuration), context.Background()
	models, generic := client.ModelsAPI, client.InferenceAPI

	row := served.TallyInstance{Features: []float32{1.5, -2}, Count: 1 << 40, Label: "café"}
	rows := served.TallyInstances{Instances: []served.TallyInstance{row}}
	tally := must(models.PredictTally(ctx).TallyInstances(rows).Execute()).Predictions[0]
	fmt.Printf("tally %.1f %.1f %d %s\n", tally.Scaled[0], tally.Scaled[1], tally.Total, tally.Echo)
	pair := served.TripleInstances{Instances: [][]float32{{1, 2}}}
	triple := must(models.PredictTriple(ctx).TripleInstances(pair).Execute()).Predictions[0]
	fmt.Printf("triple %.1f %.1f\n", triple[0], triple[1])
	scores := served.ClassesInstances{Instances: [][]float32{{0.25, 0.75}}}
	classes := must(models.PredictClasses(ctx).ClassesInstances(scores).Execute()).Predictions[0]
	fmt.Println("classes", classes["yes"])
	text := served.NewRepeatInstance("a")
	text.SetSuffix("b")
	texts := served.RepeatInstances{Instances: []served.RepeatInstance{*text}}
	repeat := must(models.PredictRepeat(ctx).RepeatInstances(texts).Execute()).Predictions[0]
	fmt.Println("repeat", strings.Join(repeat, ","))

	x := served.InferInput{Name: "x", Datatype: "FP32", Shape: []int64{1, 2}, Data: []any{1, 2}}
	request := served.InferRequest{Inputs: []served.InferInput{x}}
	output := must(generic.Infer(ctx, "triple").InferRequest(request).Execute()).Outputs[0]
	fmt.Printf("infer %s %.1f %.1f\n", output.Name, output.Data[0], output.Data[1])
	tensor := must(generic.ModelMetadata(ctx, "triple").Execute()).Inputs[0]
	fmt.Println("metadata", tensor.Name, tensor.Datatype)
	_, response, _ := generic.Infer(ctx, "nothing").InferRequest(request).Execute()
	fmt.Println("missing", response.StatusCode)
}
