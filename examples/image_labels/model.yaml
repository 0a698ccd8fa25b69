# Listing a model stops the start where its file is missing. export.py writes this one.
models:
  resnet: {}
