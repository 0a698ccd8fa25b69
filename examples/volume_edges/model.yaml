# Declaring tensors serves the pipeline on /v2 too, where a volume travels as raw bytes.
inputs:
  - {name: volume, datatype: FP32, shape: [-1, -1, -1]}
outputs:
  - {name: edges, datatype: FP32, shape: [-1, -1, -1]}
# Listing a model stops the start where its file is missing. export.py writes this one.
models:
  detector: {}
